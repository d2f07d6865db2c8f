"""A LoRA checkpoint's adapters: merged into the base model, or as a folder that `peft` loads."""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from gacc.launcher.checkpoint.lazy_state import LazyTensor
from gacc.launcher.checkpoint.manifest import Adapter, Manifest
from gacc.launcher.checkpoint.rounding import RoundingLoss
from gacc.launcher.io.files import atomic_path, write_atomically
from gacc.launcher.model import experts, lora, token_rows
from gacc.launcher.model.peft_start import ROWS
from gacc.ops.token_rows import merged as merged_rows

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def _layers(names: Collection[str]) -> list[str]:
    """The start of the names of each adapter's tensors, with its dot."""
    return [name.removesuffix(lora.DOWN) for name in names if lora.is_adapter(name) and name.endswith(lora.DOWN)]


def _is_stack(tensors: Mapping[str, LazyTensor], layer: str) -> bool:
    return tensors[layer + lora.DOWN].like.dim() == 3


def _adapted_weight(tensors: Mapping[str, LazyTensor], layer: str) -> str:
    """The name of the tensor that an adapter adds to."""
    return layer.removesuffix(f"{experts.ADAPTERS}.") if _is_stack(tensors, layer) else f"{layer}weight"


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def merged(
    tensors: Mapping[str, LazyTensor], manifest: Manifest, loss: RoundingLoss | None = None
) -> dict[str, LazyTensor]:
    """The base model's tensors, with the adapters and the token rows added. An adapter unties a tied weight.

    `loss` counts each adapted weight as it is read.
    """
    settings = manifest.lora
    assert settings is not None
    found = {name: tensor for name, tensor in tensors.items() if not lora.is_adapter(name)}
    scale = lora.scale_of(settings.alpha, settings.rank, settings.rslora)
    for layer in _layers(tensors):
        transposed = manifest.stored_name(layer + lora.DOWN) in settings.transposed
        merge = partial(lora.merged, scale=scale, transposed=transposed)
        weight = _adapted_weight(tensors, layer)
        parts = [tensors[name] for name in (weight, layer + lora.DOWN, layer + lora.UP)]
        found[weight] = LazyTensor(parts[0].like, partial(_merge, layer, merge, parts, loss))
    if settings.token_rows is not None:
        for table in settings.token_rows.lr_scales:
            with_rows = _with_rows(tensors, _module(table), settings)
            found |= {name: with_rows for name in found if manifest.stored_name(name) == table}
    return found


def _merge(layer: str, merge: Callable[..., Tensor], parts: list[LazyTensor], loss: RoundingLoss | None) -> Tensor:
    base, down, up = (part.load() for part in parts)
    weight = merge(base, down, up)
    if loss is not None:
        loss.add(layer, base, weight)
    return weight


def _token_ids(settings: Adapter) -> list[int]:
    return settings.token_rows.ids if settings.token_rows else []


def _with_rows(tensors: Mapping[str, LazyTensor], layer: str, settings: Adapter) -> LazyTensor:
    """The weight of a layer that has token rows."""
    table = tensors[f"{layer}.weight"]
    rows = tensors[f"{layer}.{token_rows.NAME}"]
    return LazyTensor(table.like, lambda: merged_rows(table.load(), rows.load(), torch.tensor(_token_ids(settings))))


def _trained_whole(names: Collection[str], manifest: Manifest, settings: Adapter) -> set[str]:
    """The modules that `peft` saves whole: those with a parameter that trained, and no submodule or token rows."""
    modules = {_module(name) for name in names if manifest.stored_name(name) in settings.also_trained}
    modules.discard("")
    for name in names:
        if token_rows.is_rows(name):
            modules.discard(_module(name))
        ancestor = _module(_module(name))
        while ancestor:
            modules.discard(ancestor)
            ancestor = _module(ancestor)
    return modules


@dataclass(frozen=True)
class PeftAdapter:
    """What a LoRA run changed, by the names of `state_dict()`. A task's `export_adapter` gets one."""

    settings: Adapter
    tensors: Mapping[str, LazyTensor]
    whole: Collection[str]
    """The modules that trained whole. `tensors` has all of their state."""
    transposed: bool
    base_class: str | None = None
    """The class of `transformers` that has these names, if the one for the task's type does not."""

    @classmethod
    def of(cls, tensors: Mapping[str, LazyTensor], manifest: Manifest) -> "PeftAdapter":
        settings = manifest.lora
        assert settings is not None
        whole = _trained_whole(tensors, manifest, settings)
        left_to_base = settings.base.keys() - settings.replaced
        own = {
            name: tensor
            for name, tensor in tensors.items()
            if manifest.stored_name(name) not in left_to_base or _module(name) in whole
        }
        shared_rows: dict[str, LazyTensor] = {}  # By stored name, so that tied layers get the same object.
        for name in filter(token_rows.is_rows, tensors):
            table = _with_rows(tensors, _module(name), settings)
            rows = table.map(lambda weight: weight[_token_ids(settings)])
            own[_module(name) + ROWS] = shared_rows.setdefault(manifest.stored_name(name), rows)
            del own[name]
        stacks = {f"{name}{experts.ADAPTERS}.{lora.DOWN}" for name in settings.stacks or ()}
        return cls(settings, own, whole, not stacks.issuperset(settings.transposed))

    def without_tied_rows(self, embedding: str | None = None) -> "PeftAdapter":
        """Leaves out a tied head's token rows. In a model of `transformers`, `peft` gives it the embedding's.

        `embedding` names the input embedding's module, for a model such as CamemBERT that lists its head first.
        """

        def is_embedding(name: str) -> bool:
            return name == f"{embedding}{ROWS}"

        rows = [name for name in self.tensors if name.endswith(ROWS)]
        kept: dict[LazyTensor, str] = {}
        for name in sorted(rows, key=is_embedding, reverse=True):
            kept.setdefault(self.tensors[name], name)
        tied = set(rows) - set(kept.values())
        return replace(self, tensors={name: tensor for name, tensor in self.tensors.items() if name not in tied})

    def save(
        self, folder: Path, base_model: str | None = None, task_type: str | None = None, revision: str | None = None
    ) -> None:
        layers = [layer.removesuffix(".") for layer in _layers(self.tensors) if not _is_stack(self.tensors, layer)]
        stacks = _Stacks(self.tensors)
        tables = [name.removesuffix(ROWS) for name in self.tensors if name.endswith(ROWS)]
        wrapped = dict.fromkeys(layers, "base_layer") | dict.fromkeys(tables, "token_adapter.base_layer")
        tensors = {}
        for name, tensor in self.tensors.items():
            module, _, kind = name.rpartition(".")
            key = f"{module}.{wrapped[module]}.{kind}" if module in wrapped else name
            key, values = stacks.converted(key, tensor.load())
            tensors[f"base_model.model.{key}"] = values.contiguous()
        with atomic_path(folder / WEIGHTS) as draft:
            save_file(tensors, draft, {"format": "pt"})
        alpha = self.settings.alpha
        config: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": task_type,
            "base_model_name_or_path": base_model,
            "revision": revision,
            "r": self.settings.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": self.settings.dropout,
            "target_modules": layers,
            "modules_to_save": sorted(name for name in self.whole if stacks.holder(name) is None) or None,
            "fan_in_fan_out": self.transposed,
            "bias": "none",
            "inference_mode": True,
        }
        if self.settings.rslora:
            config["use_rslora"] = True
        if self.base_class:  # `peft` reads the class only where there is no task type.
            config["task_type"] = None
            config["auto_mapping"] = {"base_model_class": self.base_class, "parent_library": "transformers"}
        if stacks.names:
            config["target_parameters"] = stacks.names
        if stacks.names and self.settings.dropout:
            config["lora_dropout"] = 0.0
            log.warning(
                "%s says lora_dropout=0, since peft refuses any other with experts. Outputs are the same.", CONFIG
            )
        if tables:
            config["trainable_token_indices"] = dict.fromkeys(tables, _token_ids(self.settings))
        write_atomically(folder / CONFIG, json.dumps(config, indent=2) + "\n")


class _Stacks:
    """The adapters of stacked experts, as `peft` holds those of its `target_parameters`.

    It wraps the module of the experts once for each adapted projection, with the down projection's wrapper outermost.
    Each wrapper has what it wraps as its `base_layer`.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.names = [_adapted_weight(tensors, layer) for layer in _layers(tensors) if _is_stack(tensors, layer)]
        self._wrappers: dict[str, list[str]] = {}
        """For each module, the children that hold its adapters, in the order of their wrappers from the outside."""
        for name in sorted(self.names, key=lambda name: not name.endswith(experts.DOWN)):
            module, _, projection = name.rpartition(".")
            self._wrappers.setdefault(module, []).append(projection + experts.ADAPTERS)

    def holder(self, name: str) -> str | None:
        """The wrapped module that a tensor or a module lies in, if any."""
        return next((module for module in self._wrappers if name.startswith(f"{module}.")), None)

    def converted(self, name: str, values: Tensor) -> tuple[str, Tensor]:
        """A tensor's name and values in `peft`. Its A is [experts x rank, inputs] and B [outputs, rank x experts]."""
        module = self.holder(name)
        if module is None:
            return name, values
        wrappers = self._wrappers[module]
        own_name = name.removeprefix(f"{module}.")
        child, _, factor = own_name.partition(".")
        if child not in wrappers:
            return f"{module}.{'base_layer.' * len(wrappers)}{own_name}", values
        flat = values.flatten(0, 1) if factor == lora.DOWN else values.permute(1, 2, 0).flatten(1)
        return f"{module}.{'base_layer.' * wrappers.index(child)}{factor}", flat
