"""The settings that decide a run's result, each as a card may show it."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.config import keys, saved
from gacc.launcher.config.load import Tree, flatten, with_defaults
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded
from gacc.recipes.export.card import names
from gacc.recipes.hub import private_files
from gacc.recipes.settings import Data, Model

HIDDEN = "???"
"""Stands for a value that is not shown. gacc refuses a command until each is filled in."""

_SECTIONS = ("task", "model", "data", "lora", "train", "batch", "optimizer", "schedule", "clip", "ema", "scaler")
_OTHER_KEYS = re.compile(r"seed|precision|eval\.\w+|checkpoint\.(?:init_\w+|branch_from|keep_best)")
_LEFT_OUT = re.compile(r"data\.(?:workers|cache_dir|packing)|eval\.(?:prompts|max_new_tokens)|.*\._inherited_")

_DATA_KEYS = re.compile(r"data\.(?:mix\.[\w-]+\.)?(?:path|eval_path)")
_MODEL_KEYS = ("model.pretrained", "model.adapter", "data.tokenizer", "data.chat_template", "task.teacher")
_RUN_KEYS = ("checkpoint.init_from", "checkpoint.branch_from")
_NAME_KEYS = re.compile(
    r"\w+\._target_|model\.revision|eval\.metric|lora\.(?:targets|also_train)"
    r"|optimizer\.(?:no_decay|lr_multipliers|adamw)|data\.(?:mix\.[\w-]+\.)?(?:encoding|\w+_fields?)"
)
"""Keys whose texts name classes, parameters, fields and the like."""
_SHIPPED_TASK_WORDS = ("task.objective", "task.divergence")
_WORD = re.compile(r"[\w.+-]+")


class Settings:
    def __init__(self, manifest: Manifest, run: Path | None) -> None:
        self.run = run
        task = manifest.config["task"]
        self.target: str = task[keys.TARGET]
        self.takes_text = _has_only_keys_of(task.get("model"), Model) and _has_only_keys_of(task.get("data"), Data)
        """Whether the task's `model` and `data` are those of a shipped task, as a subclass's are too."""
        self.copies = saved.task_copies(manifest.config)
        """The task's arguments that are the sections `model` and `data`."""
        tree = dict(manifest.config)
        if self.takes_text:  # It reads its own arguments, even where those differ from the sections.
            self.copies = {name: name for name in ("model", "data")}
            tree |= {name: (tree.get(name) or {}) | task[name] for name in self.copies}
        self.tree = with_defaults(tree)
        self.values = {key: value for key, value in deciding(self.tree).items() if self._is_read(key)}
        self.values["batch.size"] = manifest.batch_size
        if self.values.get("schedule.warmup_ratio") is not None:  # The run has turned it into updates.
            self.values.pop("schedule.warmup_steps", None)

    def _is_read(self, key: str) -> bool:
        section, _, name = key.partition(".")
        if section == "task":
            return name not in self.copies
        return section not in ("model", "data") or section in self.copies.values() or key == "data.shuffle"

    def shown(self, key: str) -> Any:
        """The value of a key, its public name, or `HIDDEN`."""
        value = self.values.get(key)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return self._text(key, value) or HIDDEN
        if key.startswith("data.template_args."):
            return HIDDEN
        if key.startswith("model.config."):  # The export's config.json has these.
            return value if isinstance(value, int | float) or _are_numbers_or_words(value) else HIDDEN
        if _NAME_KEYS.fullmatch(key) or (_in_schema(key) in _choices() and _are_numbers(value)):
            return value
        is_a_setting = isinstance(value, int | float) and not private_files.is_named_like_a_secret(key)
        return value if is_a_setting else HIDDEN

    def _text(self, key: str, text: str) -> str | None:
        if _NAME_KEYS.fullmatch(key) or text in _choices().get(_in_schema(key), ()):
            return text
        if _DATA_KEYS.fullmatch(key):
            return names.of_data(text, self.run)
        if key in _MODEL_KEYS and (self.takes_text or not key.startswith("task.")):
            return names.of_model(text, self.run)
        if key in _RUN_KEYS:
            return names.base_name(text)
        if key.startswith("model.config.") or (self.takes_text and key in _SHIPPED_TASK_WORDS):
            return text if _WORD.fullmatch(text) else None
        return names.base_name(text) if key.startswith("task.") and self._names_a_file(key, text) else None

    def _names_a_file(self, key: str, text: str) -> bool:
        """Whether an argument of a user's own task is the path of a file, such as its data."""
        if private_files.is_named_like_a_secret(key):
            return False
        folders = run_folder.modules(self.run) if self.run else []
        try:
            return any((folder / expanded(text)).is_file() for folder in folders)
        except OSError:  # It is too long for a name.
            return False


def _has_only_keys_of(argument: object, section: type[Model | Data]) -> bool:
    return isinstance(argument, dict) and argument.keys() <= {keys.INHERITED, *section.model_fields}


def deciding(tree: Tree) -> dict[str, Any]:
    """The values of a config that bear on the result, by their dotted keys."""
    values: dict[str, Any] = {}
    for section in dict.fromkeys([*_SECTIONS, *tree]):
        node = tree.get(section)
        if isinstance(node, Mapping):
            for name, value in node.items():
                values |= _entries(f"{section}.{name}", value)
        elif node is not None:
            values[section] = node
    return {key: value for key, value in values.items() if _decides(key)}


def _entries(key: str, value: Any) -> dict[str, Any]:
    """Opens the mappings whose entries are set one by one. Any other stays whole, since its keys may be data."""
    if key in ("model.config", "data.mix"):
        return flatten(value or {}, f"{key}.")
    if key == "data.template_args":
        return {f"{key}.{name}": inner for name, inner in value.items()}
    return {key: value}


def _decides(key: str) -> bool:
    is_listed = key.partition(".")[0] in _SECTIONS or _OTHER_KEYS.fullmatch(key) is not None
    return is_listed and not _LEFT_OUT.fullmatch(key)


def _are_numbers(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float) for item in items)


def _are_numbers_or_words(value: object) -> bool:
    return isinstance(value, list) and all(_WORD.fullmatch(str(item)) for item in value)


def _in_schema(key: str) -> str:
    return re.sub(r"^data\.mix\.[\w-]+\.", f"data.mix.{keys.ANY_NAME}.", key)


@functools.cache
def _choices() -> dict[str, set[object]]:
    """Each key of the schema, with the fixed words that it takes."""
    return {key: _literals(field.annotation) for key, _, field in keys.walk()}


def _literals(kind: Any) -> set[object]:
    if get_origin(kind) is Literal:
        return set(get_args(kind))
    return set().union(*map(_literals, get_args(kind)))
