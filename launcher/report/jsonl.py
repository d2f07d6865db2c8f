"""`metrics.jsonl`: strict JSON, one row a line."""

import json
import math
from pathlib import Path
from typing import Any, TextIO

from gacc.launcher.report.records import Outcome, Plan, Row


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLines:
    """Flushes each row, so that a killed run loses none and a reader can follow the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: TextIO | None = None

    def open(self, plan: Plan) -> None:
        self._file = self._path.open("a" if plan.first_step else "w", encoding="utf-8")

    def write(self, row: Row) -> None:
        assert self._file is not None, "open() comes before write()"
        self._file.write(json.dumps({name: _finite_or_none(value) for name, value in row.items()}) + "\n")
        self._file.flush()

    def close(self, outcome: Outcome | None) -> None:
        if self._file is not None:
            self._file.close()
