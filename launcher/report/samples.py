"""`samples.jsonl`: what the model made of `eval.prompts` at each evaluation."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from gacc.launcher.io import run_files, run_folder
from gacc.launcher.io.files import atomic_path
from gacc.launcher.report.records import Row

log = logging.getLogger(__name__)


def shown(row: Row) -> str:
    """A sample on one line, so that its text cannot pass for other output."""
    return " -> ".join(json.dumps(row[part], ensure_ascii=False) for part in ("prompt", "text"))


def record(folder: Path | None, step: int, rows: Sequence[Row]) -> None:
    """Shows an evaluation's samples, and adds them to the run's file."""
    for row in rows:
        log.info("  %s", shown(row))
    if folder is None or not rows:
        return
    path = folder / run_folder.SAMPLES
    if not run_files.is_free(folder, path):
        log.warning("%s is not a file that gacc wrote, so the samples are not added to it.", path)
        return
    try:
        with path.open("a", encoding="ascii") as file:
            file.writelines(json.dumps({"step": step} | row) + "\n" for row in rows)
    except OSError as error:
        log.warning("%s cannot be written (%s). Training goes on.", path, error.strerror)


def rewind(folder: Path, evaluated: int) -> None:
    """Removes the samples after step `evaluated`, which a resumed run makes again, and a row that a kill cut short."""
    path = folder / run_folder.SAMPLES
    if run_files.is_ours(folder, path):
        with path.open("rb") as lines, atomic_path(path) as draft, draft.open("wb") as kept:
            kept.writelines(line for line in lines if _step(line) <= evaluated)


def _step(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return float("inf")
