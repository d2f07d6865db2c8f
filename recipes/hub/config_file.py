"""The `config.json` of an export: the source's keys in the source's spelling, with what training changed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gacc.launcher.io.files import write_atomically

_OF_THE_OLD_WEIGHTS = ("quantization_config", "quantization", "compression_config", "transformers_weights")
_OF_A_HEAD = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task")
_DTYPE = ("torch_dtype", "dtype")
_WEIGHT_DTYPES = ("float32", "bfloat16", "float16")
"""Any other value in a section of the config describes something else than the weights, such as a cache."""


def has_architecture(config: Mapping[str, Any], architecture: str) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and architecture in names


def with_architecture(config: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    """The config for a model of this class. If it was another's, the keys of that one's head go."""
    if has_architecture(config, architecture):
        return dict(config)
    kept = {key: value for key, value in config.items() if key not in _OF_A_HEAD}
    return kept | {"architectures": [architecture]}


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to write. One that kept its value stays as the source has it, or stays left out."""
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def write(folder: Path, config: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Writes `config` for weights of `dtype`, which are not quantised."""
    name = str(dtype).removeprefix("torch.")
    keys = [key for key in _DTYPE if key in config] or ["dtype"]
    settings = _for_new_weights(config, name) | dict.fromkeys(keys, name)
    write_atomically(folder / "config.json", json.dumps(settings, indent=2) + "\n")


def _for_new_weights(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if key in _OF_THE_OLD_WEIGHTS and value:
            continue
        if key in _DTYPE and value in _WEIGHT_DTYPES:
            settings[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            settings[key] = _for_new_weights(value, dtype)
        else:
            settings[key] = value
    return settings
