"""`metrics.jsonl`: strict JSON, one row a line."""

import json
import math
from pathlib import Path
from typing import Any, TextIO

from gacc.launcher.report.records import Outcome, Plan, Row


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rewind(folder: Path, attempt: int, evaluated: int) -> None:
    """Cuts `metrics.jsonl` back to a checkpoint. What came after it moves to `logs/dropped.jsonl`."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return
    with path.open("r+b") as file:
        kept = 0
        for line in file:
            try:
                row = json.loads(line)
                if row["attempt"] > attempt or (row["kind"] == "eval" and row["step"] > evaluated):
                    break
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n"):  # The run was killed in the middle of this row.
                    break
            kept += len(line)
        file.seek(kept)
        if rest := file.read():
            with (folder / "logs" / "dropped.jsonl").open("ab") as dropped:
                dropped.write(rest.rstrip(b"\n") + b"\n")
        file.truncate(kept)


class JsonLines:
    """Flushes each row, so that a killed run loses none and a reader can follow the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: TextIO | None = None

    def open(self, plan: Plan) -> None:
        self._file = self._path.open("a", encoding="utf-8")

    def write(self, row: Row) -> None:
        assert self._file is not None, "open() comes before write()"
        self._file.write(json.dumps({name: _finite_or_none(value) for name, value in row.items()}) + "\n")
        self._file.flush()

    def close(self, outcome: Outcome | None) -> None:
        if self._file is not None:
            self._file.close()
