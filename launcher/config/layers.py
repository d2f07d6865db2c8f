"""Rules that depend on who set a key: gacc's own files, the user's files or the command line."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from gacc.launcher.config import keys, saved
from gacc.launcher.config.checks import usual_mode
from gacc.launcher.config.load import Tree, flatten
from gacc.launcher.config.nodes import Loading
from gacc.launcher.config.schema import TASK_SETTINGS, Config, Schedule
from gacc.launcher.errors import InputError

FOR_EVERY_TASK = [f"data.{name}" for name in Loading.model_fields]
_WARMUP_STEPS = "schedule.warmup_steps"


@dataclass(frozen=True)
class Origin:
    layer: int
    """A later layer wins. The command line is the last."""
    shipped: bool


Origins = dict[str, Origin]
"""Who set each `section.key`."""


def section_keys(tree: Tree) -> Iterator[str]:
    for name, node in tree.items():
        if isinstance(node, dict):
            yield from (f"{name}.{key}" for key in node)


def resolve_alternatives(tree: Tree, origins: Origins) -> None:
    """Of two keys that exclude each other, keeps the one from the later layer. A saved config is the earliest."""
    for pair in (("train.steps", "train.epochs"), *TASK_SETTINGS.alternatives):
        if any(saved.value(tree, key) is None for key in pair):
            continue
        first, second = (origins[key].layer if key in origins else 0 for key in pair)
        if first != second:
            earlier = pair[0] if first < second else pair[1]
            name, _, inner = earlier.partition(".")
            tree[name][inner] = None


def resolve_exclusive(tree: Tree, origins: Origins) -> None:
    """Of two keys that exclude each other, the user's cancels that of a shipped recipe or a saved config."""
    pairs = [("eval.every", "eval.per_epoch"), *TASK_SETTINGS.exclusive]
    schedule = tree.get("schedule")
    if isinstance(schedule, dict) and keys.node_class(keys.fields(Config)["schedule"], schedule) is not Schedule:
        pairs.append((_WARMUP_STEPS, "schedule.warmup_ratio"))  # A user's class gives them its own meaning.
    for pair in pairs:
        if any(saved.value(tree, key) is None for key in pair):
            continue
        others = [key for key in pair if key not in origins or origins[key].shipped]
        if len(others) == 1:
            name, _, inner = others[0].partition(".")
            tree[name][inner] = 0 if others[0] == _WARMUP_STEPS else None


def refuse_ignored(tree: Tree, origins: Origins) -> None:
    """Refuses a key of `model` or `data` that no `${...}` reference of the task passes on."""
    used = _references(tree["task"])
    known = {name for name, _, _ in keys.walk()}
    for key, origin in origins.items():
        name, _, inner = key.partition(".")
        if name not in ("model", "data") or key in FOR_EVERY_TASK or key not in known:
            continue
        if not isinstance(tree.get(name), dict) or tree[name].get(inner) is None:
            continue
        partly_used = origin.shipped and any(reference.startswith(f"{name}.") for reference in used)
        if name not in used and key not in used and not partly_used:
            raise InputError(
                f"{key} is set, but the task does not use it. Remove it, or pass it on in the recipe: "
                f"task: {{{inner}: '${{{key}}}'}}. The task's own arguments are task.NAME=VALUE."
            )


def refuse_folder_references(tree: Tree) -> None:
    """Refuses a callback's `${run.dir}`, which is filled in before the folder is chosen and then copied with it."""
    if "run.dir" in _references(tree.get("callbacks")):
        raise InputError(
            "A callback refers to ${run.dir}, which would be another folder in a sweep, a branch or a run with none "
            "named. Give it a relative path, and join that to run.folder in the hook."
        )


def supply_model(tree: Tree) -> None:
    """Gives `model` its defaults if the task refers to it and none was chosen."""
    if tree.get("model") is None and any(name.split(".")[0] == "model" for name in _references(tree["task"])):
        tree["model"] = {}


def cancel_replaced(tree: Tree, origins: Origins, chosen_groups: Container[str]) -> None:
    """Clears the shipped values that another key replaces, except in a group that the command line chose."""
    values = flatten(tree)
    for replacing, replaced in TASK_SETTINGS.replaces.items():
        if values.get(replacing) is None:
            continue
        for key in replaced:
            name, _, inner = key.partition(".")
            if key in values and key in origins and origins[key].shipped and name not in chosen_groups:
                tree[name][inner] = None


def follow_metric(tree: Tree, origins: Origins) -> None:
    """Gives `eval.mode` the value that is usual for `eval.metric`, if only that was set."""
    node = tree.get("eval")
    if "eval.metric" not in origins or "eval.mode" in origins or not isinstance(node, dict):
        return
    if mode := usual_mode(str(node.get("metric"))):
        node["mode"] = mode


def mark_inherited(tree: Tree, origins: Origins) -> None:
    """Where the user names a class, lists the keys that only gacc's files set, since that class need not take them."""
    chosen = {key for key, origin in origins.items() if not origin.shipped and key not in FOR_EVERY_TASK}
    chosen |= {key.partition(".")[0] for key in chosen}

    def is_inherited(key: str, value: Any) -> bool:
        return key in origins and key not in chosen and _references(value).isdisjoint(chosen)

    for name, field in keys.fields(Config).items():
        node = tree.get(name)
        target = origins.get(f"{name}.{keys.TARGET}")
        if not isinstance(node, dict) or target is None or target.shipped or not keys.section(field):
            continue
        inherited = [key for key, value in node.items() if is_inherited(f"{name}.{key}", value)]
        if inherited and keys.is_foreign(keys.node_class(field, node), node):
            node[keys.INHERITED] = inherited


def mark_fitted(tree: Tree, origins: Origins) -> None:
    """Notes the values that gacc may cut to fit the run or the model, which are those that the user did not set.

    A saved config has the note already, and loses it when the key is set anew.
    """
    values = flatten(tree)
    if _WARMUP_STEPS in origins:
        _mark(tree, _WARMUP_STEPS, origins[_WARMUP_STEPS].shipped)
    for key, followed in TASK_SETTINGS.follows.items():
        if values.get(followed) is None:
            continue
        if key in origins:
            _mark(tree, key, origins[key].shipped)
        elif key not in values:  # It will take its default.
            _mark(tree, key, is_fitted=True)


def _mark(tree: Tree, key: str, is_fitted: bool) -> None:
    """Adds a key to the `_inherited_` list of its section, or takes it out."""
    name, _, inner = key.partition(".")
    node = tree.setdefault(name, {})
    if not isinstance(node, dict):
        return
    marked = [other for other in node.pop(keys.INHERITED, ()) if other != inner]
    if is_fitted:
        marked.append(inner)
    if marked:
        node[keys.INHERITED] = marked


def _references(value: Any) -> set[str]:
    return set(re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*([\w.]+)", str(value)))
