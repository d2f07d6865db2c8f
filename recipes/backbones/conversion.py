"""Converts weights and settings between gacc's own models and the folders of `transformers`, in both directions."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.model import lora
from gacc.recipes.backbones.layers import ACTIVATIONS
from gacc.recipes.backbones.shape import Shape, require_agreement
from gacc.recipes.hub import weights
from gacc.recipes.hub.original import Spelling
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import Joined, StoredTensor, grown, read_headers
from gacc.recipes.settings import Model

State = Mapping[str, Tensor]
_HEADS = re.compile(r"(cls|lm_head|classifier|score|qa_outputs|multiple_choice_head)\.")
_IGNORED = re.compile(rf"^{_HEADS.pattern}|^pooler\.|_ids$|\.attn\.(masked_)?bias$")
"""Stored tensors that may go unused without a warning: other tasks' heads, and buffers that older files hold."""
_DECODER = "head.decoder.weight"
_USE_HF = "Train it with +recipe=hf."


@dataclass(frozen=True)
class Format:
    """How `transformers` stores one kind of model."""

    model_type: str
    prefix: str
    """The start of the names of the body's tensors. A file that has only the body leaves it out."""
    settings: Mapping[str, tuple[str, Any]]
    """Maps a field of `Shape` to its key in `config.json` and that key's default."""
    other_dropouts: Mapping[str, str]
    """Maps a field of `Shape` to the key of a rate that may differ from `dropout`."""
    fixed: Mapping[str, Any]
    """Keys of `config.json`, with the only value that gacc's model computes."""
    modules: Mapping[str, tuple[str, ...]]
    """Maps a module's name in gacc to its names in `transformers`, with `{}` for a block's number.

    Several of theirs are joined along the outputs.
    """
    ties: Mapping[str, str]
    """Maps a stored name to that of the tensor which it is tied to."""
    decoder: str
    """The name in `transformers` of the layer that gives the logits."""
    not_a_head: tuple[str, ...] = ()
    """Modules that gacc has in the head and `transformers` has in the body."""
    transposed: bool = False
    """Whether the blocks' matrices are stored as [inputs, outputs]."""

    def lacks(self, config: Mapping[str, Any]) -> str | None:
        """What a `config.json` asks for that gacc's model does not compute."""
        for key, only in self.fixed.items():
            if config.get(key, only) != only:
                return f"it has {key}={config[key]}"
        activation = config.get(self.settings["activation"][0])
        return (
            f"its activation is {activation}" if isinstance(activation, str) and activation not in ACTIVATIONS else None
        )

    def shape(self, source: Pretrained, keys: Model) -> Shape:
        config = source.config
        if (kind := config.get("model_type", self.model_type)) != self.model_type:
            raise source.error(f"it is a {kind} model, and this recipe loads {self.model_type} models. {_USE_HF}")
        if lacking := self.lacks(config):
            raise source.error(f"{lacking}, which gacc's own model lacks. {_USE_HF}")
        values: dict[str, Any] = {}
        for field, (key, default) in self.settings.items():
            values[field] = value = default if config.get(key) is None else config[key]
            if value is not None and not _fits(value, default):
                raise source.error(f"its config.json has {key}={value!r}, which is not a valid value.")
        values["inner"] = values["inner"] or 4 * values["hidden"]
        require_agreement(keys, *(values[field] for field in ("layers", "hidden", "heads", "heads", "inner")))
        if keys.dropout is not None:
            values["dropout"] = keys.dropout
        else:
            values |= {field: config[key] for field, key in self.other_dropouts.items() if _fits(config.get(key), 0.0)}
        return Shape(**values)

    def config(self, shape: Shape) -> dict[str, Any]:
        settings = {key: getattr(shape, field) for field, (key, _) in self.settings.items()}
        dropouts = {key: shape.rate(field) for field, key in self.other_dropouts.items()}
        return {"model_type": self.model_type, "tie_word_embeddings": True, **settings, **dropouts}

    def match(
        self, model: nn.Module, source: Pretrained, vocab_size: int, new: tuple[str, ...] = ()
    ) -> dict[str, Joined]:
        """Where the files hold each parameter, for `vocab_size` tokens, unless its name starts with one of `new`."""
        if (found := read_headers(source)) is None:
            return {}
        stored = {self._canonical(name): tensor for name, tensor in found.items()}
        self._tie(stored, source)
        report, head, matched = weights.LoadReport(), [], {}
        for name, parameter in model.named_parameters():
            if name.startswith(new):
                continue
            theirs = self._their_names(name)
            head += theirs if name.startswith("head.") and name.rpartition(".")[0] not in self.not_a_head else []
            by_token = name in ("embeddings.tokens.weight", "head.decoder.bias")
            rows, parts = len(parameter) // len(theirs), []
            wanted = (vocab_size if by_token else rows, *parameter.shape[1:])
            wanted = wanted[::-1] if self._is_transposed(name) else wanted
            for their_name in theirs:
                if (part := stored.pop(self._canonical(their_name), None)) is None:
                    report.missing.append(their_name)
                    continue
                part.require_unquantised()
                if part.shape == wanted:
                    parts.append(grown(part.t() if self._is_transposed(name) else part, rows))
                else:
                    report.misshapen.append((their_name, part.shape, wanted))
            if parts:
                matched[name] = Joined(tuple(parts))
        report.unused = [name for name in stored if not _IGNORED.search(name)]
        report.enforce(source, head)
        return matched

    def _tie(self, stored: dict[str, StoredTensor], source: Pretrained) -> None:
        """Leaves each tied tensor under one name. A file may hold it under either, or both."""
        for alias, tied_to in self.ties.items():
            if alias in stored and not stored.setdefault(tied_to, stored[alias]).equals(stored.pop(alias)):
                raise source.error(f"its {alias} differs from {tied_to}, and gacc's own model ties them. {_USE_HF}")

    def spelling(self, names: Iterable[str], model: nn.Module, keeps_head: bool) -> Spelling:
        """How the stored `names` relate to `model`. Unless `keeps_head`, they were saved for another task."""
        ours = [name for name, _ in model.named_parameters() if _pattern(name.rpartition(".")[0]) in self.modules]
        used = {self._canonical(their) for name in ours for their in self._their_names(name)}
        if _DECODER in model.state_dict():
            used |= self.ties.keys()
        unused = [name for name in names if self._canonical(name) not in used]
        return Spelling(self._canonical, [name for name in unused if keeps_head or not _HEADS.match(name)], self.prefix)

    def converted(self, state: LazyState) -> tuple[LazyState, list[str]]:
        """The tensors as `transformers` holds them, and those among them that are tied copies."""
        tensors = self.renamed(state.tensors)
        is_tied = state.ties(_DECODER, "embeddings.tokens.weight")  # A merged adapter on the decoder unties it.
        tied = [name for name in tensors if is_tied and name.startswith(f"{self.decoder}.")]
        return replace(state, tensors=tensors), tied

    def renamed(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Tensors, adapters among them, as `transformers` and `peft` hold them. Joined layers share one `lora_A`."""
        found = {}
        for name, tensor in tensors.items():
            module, kind = re.split(r"\.(?=(?:lora_[AB]\.)?\w+$)", name, maxsplit=1)
            if module == "head.decoder":
                found[f"{self.decoder}.{kind}"] = tensor
            theirs = self.their_modules(module) if module != "head.decoder" or kind == "bias" else []
            for index, their in enumerate(theirs):
                part = tensor if kind == lora.DOWN else tensor.map(partial(_chunk, index, len(theirs)))
                turns = self._is_transposed(name) and not lora.is_adapter(name)
                found[f"{their}.{kind}"] = part.map(Tensor.t) if turns else part
        return found

    def their_modules(self, module: str) -> list[str]:
        numbers = re.findall(r"\d+", module)
        return [their.format(*numbers) for their in self.modules[_pattern(module)]]

    def _their_names(self, name: str) -> list[str]:
        module, _, kind = name.rpartition(".")
        return [f"{their}.{kind}" for their in self.their_modules(module)]

    def _canonical(self, name: str) -> str:
        """A stored name without `prefix`, and with `weight` and `bias` for the `gamma` and `beta` of older files."""
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix(self.prefix)))

    def _is_transposed(self, name: str) -> bool:
        return self.transposed and name.startswith("blocks.")


def _pattern(module: str) -> str:
    return re.sub(r"\d+", "{}", module)


def _chunk(index: int, count: int, tensor: Tensor) -> Tensor:
    return tensor.chunk(count)[index]


def _fits(value: object, default: object) -> bool:
    if isinstance(default, str):
        return isinstance(value, str)
    if isinstance(default, float):
        return isinstance(value, int | float) and 0 <= value < 1
    return isinstance(value, int) and value > 0
