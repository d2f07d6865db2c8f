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
    blocks = [_OPENING, "## Top level", _table("", {name: f for name, f in fields.items() if not keys.section(f)})]
    for name, field in fields.items():
        if entry := keys.entry(field):
            blocks += [f"## {name}", _table(f"{name}.{keys.ANY_NAME}.", keys.fields(entry))]
        if (base := keys.section(field)) is None:
            continue
        choices = _choices(name, base)
        shared = {key: f for key, f in keys.fields(base).items() if key != keys.TARGET or not choices}
        blocks += [f"## {name}", _table(f"{name}.", shared)]
        for key, entry in ((key, entry) for key, f in shared.items() if (entry := keys.entry(f))):
            blocks += [f"### {name}.{key}", _table(f"{name}.{key}.{keys.ANY_NAME}.", keys.fields(entry))]
        for choice, node in choices.items():
            own = {key: f for key, f in keys.fields(node).items() if key not in shared}
            mark = " (the default)" if node is type(field.default) else ""
            blocks += [f"### {name}={choice}{mark}", _table(f"{name}.", own)]
    blocks += ["## Limits", _LIMITS]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _choices(group: str, base: type[Node]) -> dict[str, type[Node]]:
    """The shipped files of a config group that choose a class."""
    nodes = {target: node for node in keys.family(base) if (target := keys.default_target(node))}
    files = sorted((Path(conf.__file__).parent / group).glob("*.yaml")) if nodes else []
    return {path.stem: nodes[yaml.safe_load(path.read_bytes())[keys.TARGET]] for path in files}


def _table(prefix: str, fields: dict[str, FieldInfo]) -> str:
    rows = [
        f"| `{prefix}{name}` | {'none' if field.is_required() else f'`{shown_default(field)}`'} "
        f"| {'`my_module.MyClass`' if name == keys.TARGET else keys.accepted(field)} | {field.description} |"
        for name, field in fields.items()
    ]
    return "\n".join(["| key | default | valid values | meaning |", "|---|---|---|---|", *rows]) if rows else ""


if __name__ == "__main__":
    print(markdown(), end="")
