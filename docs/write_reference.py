"""Prints docs/reference.md from the schema. `make reference` runs it."""

import math
from pathlib import Path

import yaml
from pydantic.fields import FieldInfo

from gacc import conf
from gacc.launcher.config import keys, limits, schema
from gacc.launcher.config.listing import shown_default
from gacc.launcher.config.nodes import SMALLEST_SHARE, Node
from gacc.launcher.config.schema import Config
from gacc.recipes.settings import MAX_PARAMETERS, MAX_SOURCES

_OPENING = """# Config reference

Every key, generated from `launcher/config/schema.py` and `recipes/settings.py` by `make reference`. A recipe may set
other values than these defaults: `gacc train +recipe=NAME --cfg job` shows them.
[Configuring and launching](config.md) has the rules between keys.
In a section with a `_target_`, the other keys are that class's arguments."""

_LIMITS = f"""The tables above give each key's own limit. All are checked before any work starts, as are these.
[Data](data.md#bad-input) has the limits on rows of text.

| what | at most |
|---|---|
| Any whole number | 2^63 - 1 |
| Samples in an update with `batch.size=auto` | {schema.MAX_SAMPLES:,} |
| Micro-batches for each rank with `accumulation.steps=auto` | {schema.MAX_MICRO_BATCHES:,} |
| 12 x `model.layers` x `model.hidden` squared | 10^{round(math.log10(MAX_PARAMETERS))} |
| Sources in `data.mix` | {MAX_SOURCES}, each with a share of 0 or at least {SMALLEST_SHARE:g} |
| Layers and width in the `config.json` of `model.pretrained` | As for `model.layers` and `model.hidden` |
| A YAML file | {limits.MAX_BYTES >> 20} MiB, and {limits.MAX_VALUES:,} keys and values with aliases filled in |
| The whole config, with references filled in | {2 * limits.MAX_VALUES:,} values |
| Nesting, in a file or an override | {limits.MAX_LEVELS} levels |
| Trials in a sweep | {limits.MAX_TRIALS:,} |
| `gacc check --updates`, `--ranks` | {limits.MAX_CHECKED:,} |"""


def markdown() -> str:
    fields = keys.fields(Config)
    top_level = {name: field for name, field in fields.items() if not keys.section(field)}
    blocks = [_OPENING, "## Top level", _table("", top_level)]
    for name, field in fields.items():
        if keys.section(field):
            blocks += _section(name, field)
        elif entry := keys.entry(field):
            blocks += [f"## {name}", _table(f"{name}.{keys.ANY_NAME}.", keys.fields(entry))]
    blocks += ["## Limits", _LIMITS]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(name: str, field: FieldInfo) -> list[str]:
    """The headings and tables of a section: the keys that all its choices share, and then each choice's own."""
    base = keys.section(field)
    assert base is not None
    choices = _choices(name, base)
    shared = keys.fields(base)
    if choices:
        del shared[keys.TARGET]
    blocks = [f"## {name}", _table(f"{name}.", shared)]
    for key, inner in shared.items():
        if entry := keys.entry(inner):
            blocks += [f"### {name}.{key}", _table(f"{name}.{key}.{keys.ANY_NAME}.", keys.fields(entry))]
    for choice, node in choices.items():
        own = {key: inner for key, inner in keys.fields(node).items() if key not in shared}
        mark = " (the default)" if node is type(field.default) else ""
        blocks += [f"### {name}={choice}{mark}", _table(f"{name}.", own)]
    return blocks


def _choices(group: str, base: type[Node]) -> dict[str, type[Node]]:
    """The shipped files of a config group that choose a class."""
    nodes = {keys.default_target(node): node for node in keys.family(base) if keys.default_target(node)}
    if not nodes:
        return {}
    files = sorted((Path(conf.__file__).parent / group).glob("*.yaml"))
    return {path.stem: nodes[yaml.safe_load(path.read_bytes())[keys.TARGET]] for path in files}


def _table(prefix: str, fields: dict[str, FieldInfo]) -> str:
    if not fields:
        return ""
    rows = ["| key | default | valid values | meaning |", "|---|---|---|---|"]
    for name, field in fields.items():
        default = "none" if field.is_required() else f"`{shown_default(field)}`"
        valid = "`my_module.MyClass`" if name == keys.TARGET else keys.accepted(field)
        rows.append(f"| `{prefix}{name}` | {default} | {valid} | {field.description} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(markdown(), end="")
