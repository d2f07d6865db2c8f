"""Several runs side by side: the keys that differ, the scores and a field's curves."""

import contextlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gacc.launcher.config import keys, saved
from gacc.launcher.config.load import flatten, with_defaults
from gacc.launcher.config.source import parse, read_text
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.text import one_line
from gacc.launcher.report.plot import Series
from gacc.launcher.report.records import KEY_FIELDS
from gacc.launcher.results.listing import shown
from gacc.launcher.results.metrics import MetricsReader, number
from gacc.launcher.results.summary import Summary

_WIDEST = 48
_ABSENT = object()


def differences(runs: Sequence[Summary]) -> list[list[str]]:
    """A row for each key that differs: its name, and each run's value. A run with no readable config has `?`."""
    settings = list(map(_settings, runs))
    known = [each for each in settings if each is not None]
    rows = []
    for key in _all_keys(known):
        first, *others = (each.get(key) for each in known)
        if any(value != first and repr(value) != repr(first) for value in others):
            cells = ["?" if each is None else _text(each.get(key, _ABSENT)) for each in settings]
            rows.append([one_line(key), *_shortened(cells)])
    return rows


def scores(runs: Sequence[Summary]) -> list[list[str]]:
    """A row for each last score, and for the best of each metric that one of the runs follows."""
    last = [run.scores for run in runs]
    rows = [["last loss", *(shown(run.loss) for run in runs)]]
    for name in _all_keys(last):
        rows.append([f"last {one_line(name)}", *(shown(each.get(name)) for each in last)])
    for goal in dict.fromkeys(run.goal for run in runs):
        bests = [run.best(goal) for run in runs]
        if any(bests):
            cells = [f"{shown(best[0])} at {best[1]}" if best else "-" for best in bests]
            rows.append([one_line(f"best {goal.metric} ({goal.mode})"), *cells])
    return rows


def curves(runs: Sequence[Summary], name: str) -> list[Series]:
    """Each run's values of a field, by step. Where several kinds of row have it, train rows come first, then eval."""
    found: list[dict[str, Series]] = [defaultdict(Series) for _ in runs]
    fields: dict[str, Any] = {}
    for run, by_kind in zip(runs, found, strict=True):
        with contextlib.suppress(OSError):  # The summary says so.
            for row in MetricsReader(run.folder / run_folder.METRICS).rows():
                fields |= row
                value = number(row[name]) if name in row else None
                if value is not None:
                    by_kind[row["kind"]].add(row["step"], value)
    valid = [field for field, value in fields.items() if field not in KEY_FIELDS and number(value) is not None]
    if name not in (*valid, "loss"):
        hint = f"Valid: {', '.join(valid)}." if valid else "They have no rows yet."
        raise InputError(f"--metric {name} is not a field of these runs.{keys.suggest(name, valid)} {hint}")
    kind = min(_all_keys(found), key=lambda kind: (kind != "train", kind != "eval", kind), default="train")
    return [by_kind[kind] for by_kind in found]


def _all_keys(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    """Each key once, in the order of first appearance."""
    return list(dict.fromkeys(itertools.chain.from_iterable(mappings)))


def _settings(run: Summary) -> dict[str, Any] | None:
    """A run's values by dotted key, with the default of each key that its gacc did not have."""
    if not run.config:
        return None
    path = run_folder.config_of(run.folder)
    try:  # Read again as a resume reads it, for which a typed 1e-3 is a number.
        tree = parse(read_text(path), path)
    except InputError:
        return None
    for key in saved.task_copies(tree):
        del tree["task"][key]
    tree.pop(keys.UNSET, None)
    flat = flatten(with_defaults(tree))
    return {key: value for key, value in flat.items() if key != "run.dir" and not key.endswith(keys.INHERITED)}


def _text(value: object) -> str:
    if value is _ABSENT:
        return "-"
    if isinstance(value, str) and value:
        return one_line(value)
    try:
        return one_line(json.dumps(value, ensure_ascii=False))
    except TypeError:  # YAML has more types than JSON, such as dates.
        return one_line(value)


def _shortened(cells: list[str]) -> list[str]:
    """Cuts long values down to the part where they begin to differ."""
    long = {cell for cell in cells if len(cell) > _WIDEST}
    start = max(len(os.path.commonprefix(list(long))) - _WIDEST // 2, 0)  # noqa: RUF071  (text, not paths)

    def cut(cell: str) -> str:
        first = min(start, len(cell) - _WIDEST)
        end = first + _WIDEST
        before = "..." if first > 0 else ""
        after = "..." if end < len(cell) else ""
        return before + cell[first:end] + after

    return [cut(cell) if cell in long else cell for cell in cells]
