"""Between gacc's own models and the folders of `transformers`, in both directions."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from gacc.launcher.config import schema
from gacc.recipes.layers import ACTIVATIONS
from gacc.recipes.pretrained import WHOLE, Pretrained
from gacc.recipes.shape import Shape, require_agreement

log = logging.getLogger(__name__)

State = Mapping[str, Tensor]
_USE_HF = "Train it with +recipe=hf."


@dataclass(frozen=True)
class Format:
    """How `transformers` stores one kind of model."""

    model_type: str
    prefix: str
    """Starts the names of the body's tensors, except in a file that has only the body."""
    settings: Mapping[str, tuple[str, Any]]
    """A field of `Shape` to its key in `config.json` and that key's default."""
    other_dropouts: tuple[str, ...]
    fixed: Mapping[str, Any]
    """Keys of `config.json`, with the only value that gacc's model computes."""
    modules: Mapping[str, tuple[str, ...]]
    """Our module to theirs, with `{}` for a block's number. Several of theirs are joined along the outputs."""
    transposed: bool = False
    """Whether the blocks' matrices are stored as [inputs, outputs]."""

    def shape(self, source: Pretrained, keys: schema.Model) -> Shape:
        config = source.config
        if (kind := config.get("model_type", self.model_type)) != self.model_type:
            raise source.error(f"it is a {kind} model, and this recipe loads {self.model_type} models. {_USE_HF}")
        for key, only in self.fixed.items():
            if config.get(key, only) != only:
                raise source.error(f"it has {key}={config[key]}, which gacc's own model lacks. {_USE_HF}")
        values: dict[str, Any] = {}
        for field, (key, default) in self.settings.items():
            values[field] = value = default if config.get(key) is None else config[key]
            if value is not None and not _fits(value, default):
                raise source.error(f"its config.json has {key}={value!r}, which is not a valid value.")
        if values["activation"] not in ACTIVATIONS:
            raise source.error(f"its activation is {values['activation']}, which gacc's own model lacks. {_USE_HF}")
        require_agreement(keys, values["layers"], values["hidden"], values["heads"])
        values["inner"] = values["inner"] or 4 * values["hidden"]
        if keys.dropout is not None:
            values["dropout"] = keys.dropout
        return Shape(**values)

    def config(self, shape: Shape) -> dict[str, Any]:
        settings = {key: getattr(shape, field) for field, (key, _) in self.settings.items()}
        dropouts = dict.fromkeys(self.other_dropouts, shape.dropout)
        return {"model_type": self.model_type, "dtype": "float32", "tie_word_embeddings": True, **settings, **dropouts}

    @torch.no_grad()
    def load(self, model: nn.Module, source: Pretrained, new: tuple[str, ...] = ()) -> None:
        """Only the head may be missing from the files. Parameters whose names start with one of `new` are not read."""
        if (weights := source.weights()) is None:
            return
        weights = {self._modern(name): tensor for name, tensor in weights.items()}
        fresh = []
        for name, parameter in model.named_parameters():
            if name.startswith(new):
                continue
            theirs = self._their_names(name)
            if absent := [part for part in theirs if self._modern(part) not in weights]:
                if not name.startswith("head."):
                    raise source.error(f"its weights lack {absent[0]}, which its config.json calls for.")
                fresh.append(name)
                continue
            parts = [self._turned(name, weights[self._modern(part)]) for part in theirs]
            for part, target in zip(parts, parameter.chunk(len(parts)), strict=True):
                if part.shape != target.shape:
                    raise source.error(
                        f"{theirs[0]} has the shape {tuple(part.shape)}, and its config.json calls for "
                        f"{tuple(target.shape)}."
                    )
                target.copy_(part)
        if fresh:
            log.warning("model.pretrained=%s has no weights for %s, which start anew.", source.name, ", ".join(fresh))

    def save(self, state: State, config: Mapping[str, Any], folder: Path) -> None:
        tensors: dict[str, Tensor] = {}
        for name, tensor in state.items():
            if name != "head.decoder.weight":  # Tied to the embeddings.
                theirs = self._their_names(name)
                for their_name, part in zip(theirs, tensor.chunk(len(theirs)), strict=True):
                    tensors[their_name] = self._turned(name, part).clone(memory_format=torch.contiguous_format)
        partial = folder / f"{WHOLE}.partial"
        save_file(tensors, partial, {"format": "pt"})
        partial.replace(folder / WHOLE)
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    def _their_names(self, name: str) -> list[str]:
        module, _, kind = name.rpartition(".")
        numbers = re.findall(r"\d+", module)
        return [f"{their.format(*numbers)}.{kind}" for their in self.modules[re.sub(r"\d+", "{}", module)]]

    def _modern(self, name: str) -> str:
        """Older files call a norm's weight and bias `gamma` and `beta`."""
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix(self.prefix)))

    def _turned(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed and name.startswith("blocks.") else tensor


def _fits(value: object, default: object) -> bool:
    if isinstance(default, str):
        return isinstance(value, str)
    if isinstance(default, float):
        return isinstance(value, int | float) and 0 <= value < 1
    return isinstance(value, int) and value > 0
