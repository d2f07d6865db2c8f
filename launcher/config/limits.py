"""Limits on the size of a config's text. The limits on its values are in the schema."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, RangeSweep

from gacc.launcher.errors import InputError

MAX_BYTES = 4 << 20
MAX_VALUES = 50_000
MAX_LEVELS = 40
MAX_TRIALS = 100_000
MAX_CHECKED = 1024

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)(\w[\w.]*)")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")

Key = tuple[str, ...]


def check_yaml(text: str, path: Path) -> None:
    """Counts a file's values and levels as they will be once aliases are expanded, without expanding any."""
    anchors: dict[str | None, tuple[float, int]] = {}  # The values and the levels that each stands for.
    unclosed: list[tuple[str | None, float, int]] = []  # Each collection's anchor, and the counts when it began.
    values = 0.0
    deepest = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = math.inf, 0  # An alias inside its own anchor never ends.
            unclosed.append((event.anchor, values, deepest))
            values += 1
            deepest = len(unclosed)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, deepest_before = unclosed.pop()
            anchors[anchor] = values - values_before, deepest - len(unclosed)
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchors.get(event.anchor, (1, 0))
            values += size
            deepest = max(deepest, len(unclosed) + levels)
        else:
            values += 1
        line = event.start_mark.line + 1 if event.start_mark else 1
        if deepest > MAX_LEVELS:
            raise _too_deep(f"{path}, line {line}")
        if values > MAX_VALUES:
            raise _too_many(f"{path}, line {line}", MAX_VALUES, "aliases")


def check_override(line: str) -> None:
    key, _, value = line.partition("=")
    depth = key.count(".")
    for mark in re.findall(r"[][{}()]", _QUOTED.sub("", value)):
        depth += 1 if mark in "[{(" else -1
        if depth > MAX_LEVELS:
            break
    if depth > MAX_LEVELS:
        raise _too_deep(key[:80])


def check_references(tree: dict[str, Any]) -> None:
    """Counts the values of a composed config as they will be once `${...}` references are filled in."""
    nodes = dict(_nodes(tree, ()))
    sizes: dict[Key, int] = {}

    def size(key: Key, depth: int) -> int:
        if depth > 4 * MAX_LEVELS:
            raise _too_deep(".".join(key))
        if key not in sizes:
            sizes[key] = 1  # OmegaConf reports a circle of references.
            sizes[key] += sum(size(inner, depth + 1) for inner in _parts(key, nodes.get(key)))
            if sizes[key] > 2 * MAX_VALUES:
                raise _too_many(".".join(key) or "The config", 2 * MAX_VALUES, "references")
        return sizes[key]

    size((), 0)


def check_sweep(lines: Sequence[str]) -> None:
    trials = 1.0
    for override in OverridesParser.create().parse_overrides(list(lines)):
        sweep = override.value()
        if isinstance(sweep, RangeSweep):
            assert sweep.start is not None and sweep.stop is not None
            trials *= max((sweep.stop - sweep.start) / sweep.step, 1) if sweep.step else math.inf
        elif isinstance(sweep, ChoiceSweep):
            trials *= len(sweep.list)
        if trials > MAX_TRIALS:
            raise InputError(f"{override.input_line} takes the sweep past {MAX_TRIALS:,} trials. Give fewer values.")


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, dict):
        return {str(name): child for name, child in node.items()}
    if isinstance(node, list):
        return {str(index): child for index, child in enumerate(node)}
    return {}


def _nodes(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    yield key, node
    for name, child in _children(node).items():
        yield from _nodes(child, (*key, name))


def _parts(key: Key, node: Any) -> list[Key]:
    """The keys that a node holds or refers to."""
    if not isinstance(node, str):
        return [(*key, name) for name in _children(node)]
    referred = []
    for dots, path in _REFERENCE.findall(node):
        start = key[: -len(dots)] if dots else ()  # Each leading dot goes up a level. With none, the path is absolute.
        referred.append((*start, *path.split(".")))
    return referred


def _too_deep(where: str) -> InputError:
    return InputError(f"{where}: the config nests more than {MAX_LEVELS} levels deep. Flatten it.")


def _too_many(where: str, most: int, through: str) -> InputError:
    return InputError(
        f"{where}: more than {most:,} keys and values, with {through} filled in. "
        "Put bulky data in a file of its own, and give the task its path."
    )
