"""`metrics.jsonl`: strict JSON, one row a line."""

import contextlib
import json
import logging
import math
from io import FileIO
from pathlib import Path

from gacc.launcher.io import run_folder
from gacc.launcher.report.records import Outcome, Plan, Row

log = logging.getLogger(__name__)


def strict_json(row: Row) -> str:
    """A row as JSON, with null for a number that is not finite."""
    non_finite = {name: None for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)}
    return json.dumps(row | non_finite)


def rewind(folder: Path, attempt: int, evaluated: int) -> None:
    """Cuts `metrics.jsonl` back to a checkpoint. What came after it moves to `logs/dropped.jsonl`."""
    path = folder / run_folder.METRICS
    if not path.is_file():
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
    """Writes each row at once, so that a killed run loses none and a reader can follow the file.

    While the disk is full, rows wait in memory.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None
        self._waiting = bytearray()
        self._warned = False

    def open(self, plan: Plan) -> None:
        self._flush()

    def write(self, row: Row) -> None:
        self._waiting += strict_json(row).encode() + b"\n"
        self._flush()

    def close(self, outcome: Outcome | None) -> None:
        if self._waiting:
            self._flush()
        if self._file is not None:
            with contextlib.suppress(OSError):  # A network file system reports a full disk again here.
                self._file.close()

    def _flush(self) -> None:
        try:
            if self._file is None:
                self._file = self._path.open("ab", buffering=0)
            while self._waiting:
                written = self._file.write(self._waiting)
                del self._waiting[:written]
        except OSError as error:
            if not self._warned:
                log.warning(
                    "%s cannot be written (%s). Training goes on, and its rows follow if room is made.",
                    self._path,
                    error.strerror,
                )
            self._warned = True
