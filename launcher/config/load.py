"""Plain dictionaries to a checked `Config`, and back."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from gacc.launcher.config import keys, other_trainers
from gacc.launcher.config.checks import check
from gacc.launcher.config.nodes import Node, Slot
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io.files import write_atomically

Tree = dict[str, Any]

_GROUPS = ("model", "optimizer", "schedule", "scaler")


def from_dict(tree: Tree) -> Config:
    """Validates resolved values. Keys that are left out take their defaults."""
    if not tree.get("task"):
        raise InputError(
            "No task is set. Choose a recipe, as in `gacc train +recipe=bert` (`gacc recipes` lists them), "
            "or name your own class with task._target_=my_module.MyTask."
        )
    config = _validate(Config, {name: node for name, node in tree.items() if name != keys.UNSET}, "")
    assert isinstance(config, Config)
    check(config)
    return config.override({"unset": tree.get(keys.UNSET, {})})


def to_dict(config: Node) -> Tree:
    """Every key, in types that YAML and JSON have."""
    tree = {field.alias or name: plain(getattr(config, name)) for name, field in type(config).model_fields.items()}
    tree.pop(keys.UNSET, None)
    inherited = tree.pop(keys.INHERITED, None)
    tree |= plain(config.model_extra or {})
    if inherited:
        tree[keys.INHERITED] = inherited
    return tree


def plain(value: Any) -> Any:
    return map_leaves(lambda leaf: to_dict(leaf) if isinstance(leaf, Node) else leaf, value)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value of a tree, by its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def with_defaults(tree: Tree, node: type[Node] = Config) -> Tree:
    """`tree` with the keys that it leaves out, in the schema's order. Checks nothing."""
    full: Tree = {}
    for name, field in keys.fields(node).items():
        if name not in tree and field.is_required():
            continue
        value = tree[name] if name in tree else plain(field.default)
        if keys.section(field) and isinstance(value, dict):
            value = with_defaults(value, keys.node_class(field, value))
        full[name] = value
    return full | {name: value for name, value in tree.items() if name not in full}


def write(config: Config, path: Path) -> None:
    """Saves a config as plain YAML, in which nothing is an interpolation, however it looks."""
    tree = to_dict(config)
    if config.unset:
        tree[keys.UNSET] = config.unset
    write_atomically(path, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))


def _validate(node: type[Node], tree: Tree, prefix: str) -> Node:
    """Checks `tree` against a section of the schema. `prefix` is that section's dotted name, for messages."""
    _check_names(node, tree, prefix)
    values = dict(tree)
    for name, field in keys.fields(node).items():
        if name not in tree:
            continue
        entry = keys.entry(field)
        if entry and isinstance(tree[name], dict):
            values[name] = _validate_entries(entry, tree[name], prefix + name)
        elif keys.section(field):
            values[name] = _validate_section(field, tree[name], prefix, name)
    try:
        return node.model_validate(values)
    except ValidationError as error:
        raise InputError(_invalid(error, node, tree, prefix)) from None


def _check_names(node: type[Node], tree: Tree, prefix: str) -> None:
    if issubclass(node, Slot) and keys.TARGET not in tree and keys.default_target(node) is None:
        raise InputError(f"{prefix}_target_ is not set. Name the class, as in {prefix}_target_=my_module.MyClass.")
    if keys.is_foreign(node, tree):
        return
    known = set(keys.fields(node))
    if "inherited" in node.model_fields:
        known.add(keys.INHERITED)
    for name in tree:
        if name not in known:
            raise InputError(_unknown(node, str(name), prefix))


def _validate_section(field: FieldInfo, value: Any, prefix: str, name: str) -> Node | None:
    if isinstance(value, dict):
        return _validate(keys.node_class(field, value), value, f"{prefix}{name}.")
    base = keys.section(field)
    assert base is not None
    if isinstance(value, base):
        return value
    if value is None and field.default is None:
        return None
    if isinstance(value, str) and name in _GROUPS:
        hint = f"To choose one in a recipe, put `- override /{name}: {value}` in its `defaults` list."
    else:
        inner = ", ".join(f"{prefix}{name}.{key}" for key in keys.fields(base))
        hint = f"Set {inner}."
    raise InputError(f"{prefix}{name} is a section, so it cannot be {_shown(value)}. {hint}")


def _invalid(error: ValidationError, node: type[Node], tree: Tree, prefix: str) -> str:
    """The first of pydantic's complaints, with the key's valid values."""
    fields = keys.fields(node)
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] == "missing" and name not in tree:
        return f"{prefix}{name} is not set. Valid: {keys.accepted(fields[name])}."
    valid = f"Valid: {keys.accepted(fields[name])}" if name in fields else problem["msg"]
    if "too large" in problem["msg"] or "size" in problem["type"]:
        valid += ", below 2^63"
    return f"{prefix}{name} cannot be {_shown(tree.get(name))}. {valid}."


def _validate_entries(node: type[Node], entries: Mapping[Any, Any], key: str) -> dict[str, Node]:
    """A collection's entries, without those that are set to null."""
    for name, value in entries.items():
        if not re.fullmatch(r"[\w-]{1,64}", str(name)):
            raise InputError(f"{key} cannot have the name {_shown(name)}. Valid: up to 64 letters, digits, _ and -.")
        if not isinstance(value, dict | node | None):
            raise InputError(
                f"{key}.{name} is a section, so it cannot be {_shown(value)}. It has {', '.join(keys.fields(node))}."
            )
    validated = {}
    for name, value in entries.items():
        if isinstance(value, node):
            validated[str(name)] = value
        elif value is not None:
            validated[str(name)] = _validate(node, value, f"{key}.{name}.")
    return validated


def _unknown(node: type[Node], name: str, prefix: str) -> str:
    outer, dot, inner = name.partition(".")
    if dot and outer in keys.fields(node):
        return f"YAML does not read the dot in {prefix}{name}. Nest the keys, as in {outer}: {{{inner}: ...}}."
    known = [key for key in keys.fields(node) if key != keys.TARGET]
    elsewhere = [dotted for dotted, _, _ in keys.walk() if dotted.rpartition(".")[2] == name]
    targets = [keys.default_target(owner) for dotted, owner, _ in keys.walk() if dotted == prefix + name]
    owners = list(filter(None, targets))
    if owners:
        classes = ", ".join(target.rpartition(".")[2] for target in owners)
        hint = f" Only these choices of {prefix[:-1]} have it: {classes}."
    elif elsewhere:
        hint = f" Did you mean {elsewhere[0]}?"
    else:
        hint = other_trainers.suggest(prefix + name) or keys.suggest(name, known, prefix)
    return f"Unknown key {prefix}{name}.{hint} Valid keys here: {', '.join(known)}."


def _shown(value: Any) -> str:
    if value is None:
        return "null"
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 200 else f"{text[:197]}..."


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a tree with `change` applied to each value that is no mapping or list. Tuples become lists."""
    if isinstance(value, dict):
        return {name: map_leaves(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(change, item) for item in value]
    return change(value)
