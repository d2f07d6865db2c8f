"""A LoRA checkpoint's adapters: merged into the base model, or as a folder that `peft` loads."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from gacc.launcher.checkpoint.lazy_state import LazyTensor
from gacc.launcher.checkpoint.manifest import Adapter, Manifest
from gacc.launcher.io.files import atomic_path, write_atomically
from gacc.launcher.model import lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _layers(names: Collection[str]) -> list[str]:
    """The start of the names of each adapted layer's tensors, with its dot."""
    return [name.removesuffix(lora.DOWN) for name in names if lora.is_adapter(name) and name.endswith(lora.DOWN)]


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def merged(tensors: Mapping[str, LazyTensor], manifest: Manifest) -> dict[str, LazyTensor]:
    """The base model's tensors, with each adapter added to its layer's weight. That unties a tied one."""
    settings = manifest.lora
    assert settings is not None
    found = {name: tensor for name, tensor in tensors.items() if not lora.is_adapter(name)}
    for layer in _layers(tensors):
        transposed = manifest.aliases.get(layer + lora.DOWN, layer + lora.DOWN) in settings.transposed
        merge = partial(lora.merged, scale=settings.alpha / settings.rank, transposed=transposed)
        parts = [tensors[layer + name] for name in ("weight", lora.DOWN, lora.UP)]
        found[f"{layer}weight"] = LazyTensor(parts[0].like, partial(_apply, merge, parts))
    return found


def _apply(function: Callable[..., Tensor], tensors: list[LazyTensor]) -> Tensor:
    return function(*(tensor.load() for tensor in tensors))


@dataclass(frozen=True)
class PeftAdapter:
    """What a LoRA run changed, by the names of `state_dict()`. A task's `export_adapter` gets one."""

    settings: Adapter
    tensors: Mapping[str, LazyTensor]
    whole: Collection[str]
    """The modules that trained whole. `tensors` has all of their state."""
    transposed: bool

    @classmethod
    def of(cls, tensors: Mapping[str, LazyTensor], manifest: Manifest) -> "PeftAdapter":
        settings = manifest.lora
        assert settings is not None
        stored = {name: manifest.aliases.get(name, name) for name in tensors}
        parents = {name.rsplit(".", depth)[0] for name in tensors for depth in range(2, name.count(".") + 1)}
        whole = {_module(name) for name in tensors if stored[name] in settings.also_trained} - parents - {""}
        own = {name: x for name, x in tensors.items() if stored[name] not in settings.base or _module(name) in whole}
        return cls(settings, own, whole, bool(settings.transposed))

    def save(self, folder: Path, base_model: str | None = None, task_type: str | None = None) -> None:
        layers = [layer.removesuffix(".") for layer in _layers(self.tensors)]
        tensors = {}
        for name, tensor in self.tensors.items():
            module, _, kind = name.rpartition(".")
            key = f"{module}.base_layer.{kind}" if module in layers else name
            tensors[f"base_model.model.{key}"] = tensor.load().contiguous()
        with atomic_path(folder / WEIGHTS) as draft:
            save_file(tensors, draft, {"format": "pt"})
        alpha = self.settings.alpha
        config = {
            "peft_type": "LORA",
            "task_type": task_type,
            "base_model_name_or_path": base_model,
            "r": self.settings.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": self.settings.dropout,
            "target_modules": layers,
            "modules_to_save": sorted(self.whole) or None,
            "fan_in_fan_out": self.transposed,
            "bias": "none",
            "inference_mode": True,
        }
        write_atomically(folder / CONFIG, json.dumps(config, indent=2) + "\n")
