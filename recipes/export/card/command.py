"""The `gacc train` command that repeats a run: the nearest shipped recipe, and the keys that differ from it."""

import functools
import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from gacc import conf
from gacc.launcher.config import keys, layers, saved
from gacc.launcher.config.load import Tree, with_defaults
from gacc.recipes.export.card.settings import HIDDEN, Settings, deciding

_CONF = Path(conf.__file__).parent
_GROUPS = {"optimizer": "adamw", "schedule": "constant", "scaler": "auto"}
"""The config groups that choose a class, with their defaults."""
_FITTED = ("schedule.warmup_steps", "data.seq_len")
"""gacc may cut a recipe's value of these, and never one that is typed."""
_BARE = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
_NOT_TEXT = ("null", "true", "false", "inf", "nan")
_KEY = re.compile(r"[\w.-]+", re.ASCII)
_PATTERN = re.compile(r"[\w.*?/-]+", re.ASCII)
_LINE_WIDTH = 100


def command(settings: Settings) -> str:
    """The command, as lines for a shell."""
    recipes = recipes_with_task(settings)
    if recipes:
        words = min(([f"+recipe={name}", *_overrides(settings, _recipe(name))] for name in recipes), key=len)
    else:
        references = [f"task.{name}=${{{section}}}" for name, section in settings.copies.items()]
        words = [*_overrides(settings, {}), *references]

    lines = ["gacc train"]
    for word in map(shlex.quote, words):
        if len(lines[-1]) + len(word) < _LINE_WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return " \\\n".join(lines)


def recipes_with_task(settings: Settings) -> list[str]:
    return [name for name in _choices("recipe") if _has_task(_recipe(name), settings)]


def group_choice(group: str, settings: Settings) -> str | None:
    """The shipped choice, such as `adamw`, that the run has in a config group. None for a user's own class."""
    target = settings.values[f"{group}.{keys.TARGET}"]
    return next((name for name, tree in _choices(group).items() if tree[keys.TARGET] == target), None)


def _has_task(recipe: Tree, settings: Settings) -> bool:
    """Whether a recipe names the run's task, and gives it no argument that the run did not."""
    task: Tree = recipe["task"]
    target: str = task[keys.TARGET]
    return target == settings.target and task.keys() <= settings.tree["task"].keys()


def _overrides(settings: Settings, recipe: Tree) -> list[str]:
    tree = {name: dict(node) for name, node in recipe.items()}
    words = []
    for group, default in _GROUPS.items():
        choice = group_choice(group, settings) or default
        chosen = _choices(group)[choice]
        if tree.setdefault(group, dict(_choices(group)[default]))[keys.TARGET] != chosen[keys.TARGET]:
            tree[group] = dict(chosen)  # A choice replaces all that the recipe sets in its section.
            words.append(f"{group}={choice}")

    for key in _differing(settings, tree):
        if _KEY.fullmatch(key):
            words.append(f"{key}={_literal(settings.shown(key)) or HIDDEN}")
    return words


def _differing(settings: Settings, tree: Tree) -> list[str]:
    """The keys to type over the recipe in `tree`. One that is typed may cancel others, as epochs cancel steps."""
    classes = {group: {keys.TARGET: tree[group][keys.TARGET]} for group in _GROUPS}
    defaults = deciding(with_defaults(classes | {"model": {}}))
    given = defaults | deciding(tree)
    typed = {key for key, value in settings.values.items() if value not in (given.get(key), defaults.get(key))}
    typed |= {key for key in _FITTED if saved.value(tree, key) and _was_typed(settings, key)}

    origins = dict.fromkeys(layers.section_keys(tree), layers.Origin(1, shipped=True))
    for key in typed:
        section, *inner = key.split(".")
        if inner:
            tree.setdefault(section, {})[inner[0]] = settings.tree[section][inner[0]]
            origins[f"{section}.{inner[0]}"] = layers.Origin(2, shipped=False)
    layers.cancel_replaced(tree, origins, ())
    layers.resolve_alternatives(tree, origins)
    layers.follow_metric(tree, origins)

    given = defaults | deciding(tree)
    return [key for key, value in settings.values.items() if key in typed or value != given.get(key)]


def _was_typed(settings: Settings, key: str) -> bool:
    section, _, name = key.partition(".")
    return bool(settings.values.get(key)) and name not in settings.tree[section].get(keys.INHERITED, ())


def _literal(value: Any) -> str | None:
    """A value in the grammar of overrides. None for one that would need escapes."""
    if isinstance(value, list):
        items = [_literal(item) for item in value]
        return f"[{','.join(map(str, items))}]" if all(items) else None
    if isinstance(value, dict):
        entries = [f"{pattern}:{number}" for pattern, number in value.items()]
        return f"{{{','.join(entries)}}}" if all(map(_PATTERN.fullmatch, value)) else None
    if not isinstance(value, str):
        return json.dumps(value)
    if value == HIDDEN or (_BARE.fullmatch(value) and value.lower() not in _NOT_TEXT):
        return value
    needs_escapes = not value.isprintable() or any(mark in value for mark in ('"', "\\", "${"))
    return None if needs_escapes else f'"{value}"'


@functools.cache
def _choices(group: str) -> dict[str, Tree]:
    return {path.stem: yaml.safe_load(path.read_bytes()) for path in sorted((_CONF / group).glob("*.yaml"))}


def _recipe(name: str) -> Tree:
    """A shipped recipe's sections, over those of the groups that it chooses."""
    tree = dict(_choices("recipe")[name])
    for entry in tree.pop("defaults"):
        if isinstance(entry, dict):
            ((line, choice),) = entry.items()
            group = line.rpartition("/")[2]
            tree[group] = _choices(group)[choice] | tree.get(group, {})
    for group, default in _GROUPS.items():
        tree[group] = _choices(group)[default] | tree.get(group, {})
    return tree
