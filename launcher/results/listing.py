"""A run's summary as a row of a table, or as JSON."""

import math
import time
from datetime import UTC, datetime
from typing import Any

from gacc.launcher.io import text
from gacc.launcher.results.summary import Summary

HEADER = ("folder", "task", "status", "step", "loss", "best", "last active", "")


def as_row(run: Summary) -> tuple[str, ...]:
    best = run.best(run.goal)
    cells = (
        run.folder,
        (run.task or "-").rpartition(".")[2],
        run.status,
        f"{run.step}/{run.steps or '?'}" if run.step or run.steps else "-",
        shown(run.loss),
        f"{run.goal.metric} {shown(best[0])}" if best else "-",
        "-" if run.active is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(run.active)),
        "; ".join(run.notes),
    )
    return tuple(map(text.one_line, cells))


def as_json(run: Summary) -> dict[str, Any]:
    best, best_step = run.best(run.goal) or (None, None)
    return {
        "folder": str(run.folder),
        "task": run.task,
        "status": run.status,
        "step": run.step,
        "steps": run.steps,
        "loss": _finite(run.loss),
        **run.goal._asdict(),
        "best": best,
        "best_step": best_step,
        "scores": {name: _finite(value) for name, value in run.scores.items()},
        "checkpoint": None if run.checkpoint is None else str(run.checkpoint),
        "last_active": None if run.active is None else datetime.fromtimestamp(int(run.active), UTC).isoformat(),
        "notes": run.notes,
    }


def shown(value: float | None) -> str:
    return "-" if value is None else text.number(value)


def _finite(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value
