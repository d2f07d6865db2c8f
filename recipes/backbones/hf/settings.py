"""The `config.json` of an exported `transformers` model. The library would write it in its own version's spelling."""

from collections.abc import Mapping
from typing import Any

from gacc.recipes.hub import config_file

_NOT_SETTINGS = ("architectures", "dtype", "transformers_version", "_name_or_path")
_OLDER_ROPE = ("rope_theta", "rope_scaling")
_ALSO_OUTSIDE = ("vocab_size", "pad_token_id")
"""Keys of a text model that some files repeat beside its `text_config`."""


def updated(stored: Mapping[str, Any], before: Any, after: Any) -> dict[str, Any]:
    """The `stored` keys, with the changes from the config `before`, which was read from them, to `after`."""
    changed = config_file.changes(before.to_dict(), after.to_dict())
    settings = dict(stored)
    if "rope_parameters" in changed:  # The older spelling would win.
        settings = {key: value for key, value in settings.items() if key not in _OLDER_ROPE}
    for key in "num_labels", "_num_labels":
        if key in settings:
            settings[key] = after.num_labels
    for key, value in changed.items():
        if key in after.sub_configs and isinstance(stored.get(key), dict) and value is not None:
            settings[key] = updated(stored[key], getattr(before, key), getattr(after, key))
        elif key not in _NOT_SETTINGS:
            settings[key] = value
    return settings


def labels(model: Any) -> dict[str, Any]:
    """The keys that describe a classifier's head. Empty for a language model."""
    if model.config.problem_type is None or "ForSequenceClassification" not in type(model).__name__:
        return {}
    return {key: getattr(model.config, key) for key in ("id2label", "label2id", "problem_type")}


def with_text_model(stored: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a model with towers, whose `text_config` is now `text`."""
    changed = config_file.changes(stored.get("text_config") or {}, text)
    repeated = {key: value for key, value in changed.items() if key in _ALSO_OUTSIDE and key in stored}
    return {**stored, **repeated, "text_config": dict(text)}


def untied(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keys with tying turned off, both inside `text_config` and beside it, since loaders read either."""
    found = {**settings, "tie_word_embeddings": False}
    if isinstance(found.get("text_config"), dict):
        found["text_config"] = untied(found["text_config"])
    return found
