"""Every key with its default, meaning and valid values, written out from the schema."""

import json

from gacc.launcher.config import keys


def reference() -> str:
    """A key that only some choices of a group have, or whose default differs, names those choices."""
    owners: dict[tuple[str, str], list[str]] = {}
    choices: dict[str, set[str]] = {}
    for name, node, field in keys.walk():
        if name.endswith(keys.TARGET):
            entry = name, f"{field.description}: my_module.MyClass"
        else:
            default = field.default if isinstance(field.default, str) else json.dumps(field.default)
            entry = (
                f"{name}={default}".replace(" ", ""),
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
