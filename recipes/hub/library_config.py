"""A `config.json` as `transformers`, an optional package, reads it. Its config classes judge `model.config`."""

import dataclasses
import importlib
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.hub import overrides as config_overrides
from gacc.recipes.hub import rope_overrides
from gacc.recipes.hub.model_config import ModelConfig
from gacc.recipes.hub.overrides import TOKEN_IDS, Override, Overrides, like, named_in, renamed

INSTALL_HINT = "Run `pip install '.[hf]'` in gacc's folder."
"""The extra picks a version of `transformers` that gacc works with."""

_TEXT = "text_config"
_IN_BOTH = ("tie_word_embeddings", "vocab_size", *TOKEN_IDS)
"""Keys of a text model that loaders also read beside its `text_config`."""
_TOWER = re.compile(r"vision|visual|image|audio|speech")


def transformers() -> Any:
    try:
        library: Any = importlib.import_module("transformers")
    except ImportError:
        raise InputError(f"This model needs the transformers package. {INSTALL_HINT}") from None
    library.logging.disable_progress_bar()
    return library


def read(source: ModelConfig, folder: Path) -> Any:
    """A new `transformers` config from the `config.json` in `folder`."""
    library = transformers()
    model_type = str(source.stored_config.get("model_type"))
    if model_type not in library.CONFIG_MAPPING:
        raise source.error(
            f"transformers {library.__version__} has no model type {model_type!r}, and gacc runs no code from "
            "a model's own files. Upgrade transformers, or write a task for the model."
        )
    try:
        return library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each model's class validates in its own way.
        if not source.overrides:
            raise source.error(f"transformers refuses its config.json: {error}") from None
        reason = " ".join(str(error).split())
        raise InputError(f"transformers refuses {named_in(reason, source.overrides)}: {reason}") from None


def from_keys(source: ModelConfig, keys: Mapping[str, Any]) -> Any:
    """A new `transformers` config. It is read from a file, as an export's will be."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(keys))
        config = read(source, Path(folder))
    config.name_or_path = ""
    return config


def overridden(source: ModelConfig) -> dict[str, Any]:
    """The stored keys with the overrides. Refuses one that the type does not know, or does not act on."""
    before = from_keys(source.with_overrides(()), source.stored_config)
    keys = _applied(source.stored_config, source.overrides, before)
    after = from_keys(source, keys)
    for override in source.overrides:
        _require_effect(source, override, before, after)
    text = after.get_text_config()
    layer_types = getattr(text, "layer_types", None) or ()
    in_text = tuple(each.at(*each.path[-1:]) for each in source.overrides)
    config_overrides.require_window_in_use(in_text, keys.get(_TEXT) or keys, layer_types)
    return keys


def _applied(stored: Mapping[str, Any], overrides: Overrides, config: Any) -> dict[str, Any]:
    """`stored`, from which `config` was read, with the overrides in their sections."""
    placed = [each for override in overrides for each in _placed(override, config)]
    keys = dict(stored)
    for name in _sections(config):
        inner = tuple(each.at(*each.path[1:]) for each in placed if each.name == name)
        if not inner:
            continue
        if name == _TEXT and not stored.get(_TEXT):  # Older files have the text model's keys at the top.
            keys = _applied(keys, inner, config.text_config)
        else:
            keys[name] = _applied(stored.get(name) or {}, inner, getattr(config, name))
    return _applied_here(keys, tuple(each for each in placed if each.name not in _sections(config)), config)


def _applied_here(stored: Mapping[str, Any], overrides: Overrides, config: Any) -> dict[str, Any]:
    values = config.to_dict()
    keys = dict(stored)
    plain = []
    for override in overrides:
        if _is_rotary(override, config):
            continue
        if len(override.path) > 1:
            _require_inner_key(override, values.get(override.name))
            keys.setdefault(override.name, values.get(override.name))
        plain.append(like(override, _value_at(override.path, values)))
        # A file may have the key under another of its names, which would win.
        aliases = [alias for alias, name in config.attribute_map.items() if name == override.name and alias in keys]
        plain += [plain[-1].at(alias, *override.path[1:]) for alias in aliases]
    keys = config_overrides.applied(keys, plain)
    rotary = tuple(override for override in overrides if _is_rotary(override, config))
    return rope_overrides.applied(keys, rotary, values.get("rope_parameters") or {}, values.get(rope_overrides.LENGTH))


def _placed(override: Override, config: Any) -> Overrides:
    """The override under the type's own name. A key of a text model goes to `text_config`, with that prefix or not."""
    (override,) = renamed([override], config.attribute_map)
    sections = _sections(config)
    if override.name in sections and len(override.path) == 1:
        raise override.error(f"{override.name} is a section. Set a key inside it.")
    if override.name in sections and _TOWER.search(override.name):
        raise override.error("gacc trains only the text model, and exports its towers as they are. Leave it out.")
    if _TEXT not in sections:
        return (override,)
    if override.name == _TEXT:
        inner = override.at(*override.path[1:])
    elif override.name in _names(config) - _names(config.text_config):
        return (override,)
    else:
        inner = override
    in_text = inner.at(_TEXT, *inner.path)
    if inner.name in _IN_BOTH and inner.name in vars(config):
        return in_text, inner
    return (in_text,)


def _sections(config: Any) -> list[str]:
    return [name for name in config.sub_configs if hasattr(getattr(config, name, None), "to_dict")]


def _names(config: Any) -> set[str]:
    """The keys that a config's class declares."""
    names = {field.name for field in dataclasses.fields(config) if not field.name.startswith("_")}
    if getattr(config, "rope_parameters", None):
        names.update(rope_overrides.KEYS)
    return names.union(config.attribute_map, config.attribute_map.values())


def _is_rotary(override: Override, config: Any) -> bool:
    return override.name in rope_overrides.KEYS and bool(getattr(config, "rope_parameters", None))


def _require_inner_key(override: Override, current: object) -> None:
    """Checks the path of a key inside a plain mapping. One that is null or empty takes any."""
    for depth, name in enumerate(override.path[1:], 1):
        if current is None or current == {}:
            return
        if not isinstance(current, dict):
            raise override.error(f"{override.path[depth - 1]} is one value, with no keys inside it.")
        if name not in current:
            raise override.at(name).unknown(override.path[depth - 1], map(str, current))
        current = current[name]


def _value_at(path: tuple[str, ...], values: Any) -> Any:
    for name in path:
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _require_effect(source: ModelConfig, override: Override, before: Any, after: Any) -> None:
    """A config takes any key as an attribute, and works some out anew, so only the result shows what was obeyed."""
    inner, owner = _destination(override, after)
    is_declared = inner.name in _names(owner)
    if is_declared and _holds(inner, owner):
        return
    kind = f"a {after.model_type} config"
    if _is_rotary(inner, owner):
        raise override.error(f"{kind} would not keep it, and would have rope_parameters={owner.rope_parameters}.")
    others = tuple(other for other in source.overrides if other is not override)
    try:
        without = from_keys(source, _applied(source.stored_config, others, before))
    except InputError:  # The others need this one.
        return
    values = owner.to_dict()
    values_without = _destination(override, without)[1].to_dict()
    if is_declared and values == values_without:
        raise override.error(f"it has no effect, since {kind} works that value out from its other keys.")
    # An older key, such as `sliding_window_pattern`, counts if it changes the declared ones.
    if not is_declared and all(values.get(name) == values_without.get(name) for name in _names(owner)):
        raise inner.unknown(kind, _names(owner) | _names(after))


def _destination(override: Override, config: Any) -> tuple[Override, Any]:
    """The innermost config that an override reaches, after the override with its path there."""
    placed = _placed(override, config)[0]
    if placed.name not in _sections(config):
        return placed, config
    return _destination(placed.at(*placed.path[1:]), getattr(config, placed.name))


def _holds(override: Override, config: Any) -> bool:
    """Whether the config has the value. Null asks for a default."""
    if override.value is None:
        return True
    if not _is_rotary(override, config):
        return bool(_value_at(override.path, config.to_dict()) == override.value)
    name = "rope_type" if override.path[-1] == "type" else override.path[-1]
    parameters = config.rope_parameters
    sets = [parameters, *(each for each in parameters.values() if isinstance(each, dict))]
    return any(each.get(name) == override.value for each in sets)
