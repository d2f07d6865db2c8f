"""The `config.json` of an export: the source's keys in the source's spelling, with what training changed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gacc.launcher.io.files import write_atomically

_STORAGE_KEYS = (
    "quantization_config",
    "quantization",
    "compression_config",
    "expert_dtype",
    "transformers_weights",
)
"""These describe how the source stored its weights, and are not true of an export."""
_HEAD_KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task")
_DTYPE_KEYS = ("torch_dtype", "dtype")
_WEIGHT_DTYPES = ("float32", "bfloat16", "float16")
"""A dtype key with any other value describes something other than the weights, such as a cache."""


def has_architecture(config: Mapping[str, Any], architecture: str) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and architecture in names


def with_architecture(config: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    """The config for a model of this class. If it named another class, the keys of that class's head are dropped."""
    if has_architecture(config, architecture):
        return dict(config)
    kept = {key: value for key, value in config.items() if key not in _HEAD_KEYS}
    return kept | {"architectures": [architecture]}


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `after` that are new or changed. Writing only these keeps the source's spelling of the rest."""
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def write(folder: Path, config: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Writes `config` for weights of `dtype`, which are not quantised."""
    name = str(dtype).removeprefix("torch.")
    keys = [key for key in _DTYPE_KEYS if key in config]
    if not keys:
        keys = ["dtype"]
    settings = _for_new_weights(config, name) | dict.fromkeys(keys, name)
    write_atomically(folder / "config.json", json.dumps(settings, indent=2) + "\n")


def _for_new_weights(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if key in _STORAGE_KEYS and value:
            continue
        if key in _DTYPE_KEYS and value in _WEIGHT_DTYPES:
            settings[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            settings[key] = _for_new_weights(value, dtype)
        else:
            settings[key] = value
    return settings
