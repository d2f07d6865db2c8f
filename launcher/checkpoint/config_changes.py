"""How a config differs from the one that a checkpoint was saved with."""

from collections.abc import Iterable, Mapping
from typing import Any

from gacc.launcher.config.keys import collections
from gacc.launcher.config.load import flatten, with_defaults
from gacc.launcher.config.schema import TASK_SETTINGS

_RESULT_SECTIONS = ("task", "model", "data", "lora", "optimizer", "schedule", "batch", "clip", "ema")
_RESULT_KEYS = (*(f"{section}." for section in _RESULT_SECTIONS), "seed", "checkpoint.init_")
_HARMLESS_KEYS = ("data.workers", *TASK_SETTINGS.location_keys, *TASK_SETTINGS.speed_keys)

Changes = Mapping[str, str]
"""Each key that differs from the checkpoint's, with its two values as text."""


def between(saved: Mapping[str, Any], config: Mapping[str, Any]) -> Changes:
    # A key that an older gacc did not have had its default. A task's copy of it is no change.
    before = flatten(with_defaults(dict(saved)))
    after = flatten(config)
    new_copies = {f"task.{key}" for key in after.keys() - flatten(saved).keys()}
    changes = {}
    for key in after | before:
        if str(before.get(key)) != str(after.get(key)) and key not in new_copies and _is_compared(key):
            changes[key] = f"{before.get(key)} -> {after.get(key)}"
    return changes


def _is_compared(key: str) -> bool:
    if key.startswith(("run.", "slurm.")) or key.endswith("._inherited_"):
        return False
    sources = tuple(f"{name}." for name in collections() - {"callbacks"})  # The data's identity covers a mix's sources.
    return not key.removeprefix("task.").startswith(sources)


def listed(changes: Changes, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that have changed, each with its two values."""
    return [f"{key} {changes[key]}" for key in keys if key in changes]


def affecting_results(changes: Changes) -> list[str]:
    """The changed keys that alter training."""
    keys = [key for key in changes if key.startswith(_RESULT_KEYS) and key not in _HARMLESS_KEYS]
    return [key for key in keys if not _is_a_copy(key, changes)]


def _is_a_copy(key: str, changes: Changes) -> bool:
    """Whether a key is the task's copy of one in `model` or `data`, which counts under that section's name."""
    original = key.removeprefix("task.")
    return original != key and "." in original and changes.get(original) == changes[key]
