"""The recipes, config groups and keys, as `gacc recipes` and `--help` list them."""

import json
from pathlib import Path

from pydantic.fields import FieldInfo

from gacc.launcher.config import keys
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.source import SHIPPED, read_text
from gacc.launcher.errors import InputError
from gacc.launcher.io.columns import columns


def group_listing(composer: Composer) -> str:
    groups = {path.parent.name for folder in composer.folders for path in folder.glob("*/*.yaml")}
    blocks = []
    for group in sorted(groups, key=lambda name: (name != "recipe", name)):
        plus = "+" if group == "recipe" or not (SHIPPED / group).is_dir() else ""
        rows = [(f"{plus}{group}={name}", _opening_comment(path)) for name, path in composer.choices(group).items()]
        blocks.append(f"{group}:\n{columns(rows, indent=2)}")
    return "\n\n".join(blocks)


def _opening_comment(path: Path) -> str:
    """The comment that the file opens with."""
    try:
        lines = read_text(path).splitlines()
    except InputError as error:
        return str(error)
    for line in filter(str.strip, lines):
        if not line.startswith("#"):
            break
        if "@package" not in line:
            return line.lstrip("# ")
    return ""


def key_listing() -> str:
    """Every key with its default and meaning. One that differs among a group's choices names those choices."""
    owners: dict[tuple[str, str], list[str]] = {}
    choices: dict[str, set[str]] = {}
    for name, node, field in keys.walk():
        if name.endswith(keys.TARGET):
            entry = name, f"{field.description}: my_module.MyClass"
        else:
            entry = (
                f"{name}={shown_default(field)}".replace(" ", ""),
                f"{field.description}. Valid: {keys.accepted(field)}",
            )
        classes = owners.setdefault(entry, [])
        if target := keys.default_target(node):
            classes.append(target.rpartition(".")[2])
            choices.setdefault(name.partition(".")[0], set()).add(classes[-1])

    lines = []
    for (setting, meaning), classes in owners.items():
        is_general = set(classes) == choices.get(setting.partition(".")[0], set())
        only = "" if is_general else f"  ({', '.join(classes)})"
        lines.append(f"  {setting}{only}\n      {meaning}")
    return "\n".join(lines)


def shown_default(field: FieldInfo) -> str:
    if field.is_required():
        return "???"
    return field.default if isinstance(field.default, str) else json.dumps(field.default)
