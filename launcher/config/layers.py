"""Rules that depend on who set a key: gacc's own files, the user's files or the command line."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from gacc.launcher.config import keys
from gacc.launcher.config.checks import usual_mode
from gacc.launcher.config.load import Tree, flatten
from gacc.launcher.config.nodes import Loading
from gacc.launcher.config.schema import TASK_SETTINGS, Config
from gacc.launcher.errors import InputError

FOR_EVERY_TASK = [f"data.{name}" for name in Loading.model_fields]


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
        node = tree.get(pair[0].partition(".")[0])
        layers = {key.partition(".")[2]: origins[key].layer if key in origins else 0 for key in pair}
        if isinstance(node, dict) and all(node.get(key) is not None for key in layers) and len({*layers.values()}) > 1:
            node[min(layers, key=layers.__getitem__)] = None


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
        for key in replaced if values.get(replacing) is not None else ():
            name, _, inner = key.partition(".")
            if key in values and key in origins and origins[key].shipped and name not in chosen_groups:
                tree[name][inner] = None


def follow_metric(tree: Tree, origins: Origins) -> None:
    """Gives `eval.mode` the value that is usual for `eval.metric`, if only that was set."""
    if "eval.metric" not in origins or "eval.mode" in origins or not isinstance(node := tree.get("eval"), dict):
        return
    if mode := usual_mode(str(node.get("metric"))):
        node["mode"] = mode


def mark_inherited(tree: Tree, origins: Origins) -> None:
    """Notes the keys that a user's class was left by gacc's files, since it need not take those."""
    chosen = {key for key, origin in origins.items() if not origin.shipped and key not in FOR_EVERY_TASK}
    chosen |= {key.partition(".")[0] for key in chosen}
    for name, field in keys.fields(Config).items():
        node, target = tree.get(name), origins.get(f"{name}.{keys.TARGET}")
        if not isinstance(node, dict) or target is None or target.shipped or not keys.section(field):
            continue
        inherited = [
            key
            for key, value in node.items()
            if f"{name}.{key}" in origins and f"{name}.{key}" not in chosen and not _references(value) & chosen
        ]
        if inherited and keys.is_foreign(keys.node_class(field, node), node):
            node[keys.INHERITED] = inherited


def mark_fitted(tree: Tree, origins: Origins) -> None:
    """Notes the values that gacc may cut to fit the run or the model, which are those that the user did not set.

    A saved config has the note already, and loses it when the key is set anew.
    """
    values = flatten(tree)
    following = [key for key, followed in TASK_SETTINGS.follows.items() if values.get(followed) is not None]
    for key in ("schedule.warmup_steps", *following):
        name, _, inner = key.partition(".")
        if key not in origins and (key in values or key not in following):
            continue
        if not isinstance(node := tree.setdefault(name, {}), dict):
            continue
        marked = [other for other in node.pop(keys.INHERITED, ()) if other != inner]
        if key not in origins or origins[key].shipped:
            marked.append(inner)
        if marked:
            node[keys.INHERITED] = marked


def _references(value: Any) -> set[str]:
    return set(re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*([\w.]+)", str(value)))
