"""What a run folder says of its run: the status, how far it has come and its scores."""

import contextlib
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gacc.launcher.assembly.sizes import total_steps
from gacc.launcher.checkpoint import manifest as manifests
from gacc.launcher.checkpoint.manifest import Damaged, Manifest
from gacc.launcher.cluster.lock import is_in_use
from gacc.launcher.cluster.stop import Status
from gacc.launcher.config import given, saved, schema
from gacc.launcher.config.load import Tree
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder, run_search
from gacc.launcher.report.records import KEY_FIELDS, Row
from gacc.launcher.results.metrics import MetricsReader, number

_ACTIVE_S = 600


class Goal(NamedTuple):
    """A run's `eval.metric` and `eval.mode`."""

    metric: str = "eval_loss"
    mode: str = "min"


@dataclass
class Summary:
    folder: Path
    status: Status = Status.UNFINISHED
    notes: list[str] = field(default_factory=list)
    """What is wrong with the run, why it stopped or where it would resume."""
    config: Tree = field(default_factory=dict)
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    """The loss of the last update; NaN if it was not finite."""
    evaluations: list[Row] = field(default_factory=list)
    """The eval rows since the evaluation data last changed."""
    checkpoint: Path | None = None
    active: float | None = None
    """When the run last wrote, in seconds since the epoch."""

    @property
    def task(self) -> str | None:
        """The task's `_target_`, or the class of the object that `train()` was given."""
        target = saved.value(self.config, "task._target_")
        if target == given.TARGET:
            return str(saved.value(self.config, "task.name"))
        return str(target) if target else None

    @property
    def goal(self) -> Goal:
        chosen = {name: saved.value(self.config, f"eval.{name}") for name in Goal._fields}
        return Goal(**{name: value for name, value in chosen.items() if isinstance(value, str)})

    @property
    def scores(self) -> dict[str, float]:
        """The numbers of the last evaluation."""
        row = self.evaluations[-1] if self.evaluations else {}
        numbers = {name: number(value) for name, value in row.items() if name not in KEY_FIELDS}
        return {name: value for name, value in numbers.items() if value is not None}

    def best(self, goal: Goal) -> tuple[float, int] | None:
        """The best finite value of a metric, and the first step that had it."""
        values = ((number(row.get(goal.metric)), row["step"]) for row in self.evaluations)
        finite = ((value, step) for value, step in values if value is not None and not math.isnan(value))
        choose = max if goal.mode == "max" else min
        return choose(finite, key=lambda pair: pair[0], default=None)


def summarise(folder: Path) -> Summary:
    """Reads a run folder. Whatever is wrong with it goes in the summary's notes."""
    run = Summary(folder)
    try:
        if "checkpoints" in run_search.subfolders(folder):
            run_search.subfolders(folder / "checkpoints")  # Globbing would take an unreadable one for empty.
        _read(run)
    except OSError as error:
        run.status = Status.DAMAGED
        run.notes.append(f"{Path(error.filename or folder).name} cannot be read: {error.strerror}")
    return run


def _read(run: Summary) -> None:
    folder = run.folder
    config = run_folder.config_of(folder)
    written = (config, folder / run_folder.METRICS, folder / "checkpoints", folder / run_files.LOCK_OWNER)
    run.active = max((path.stat().st_mtime for path in written if path.exists()), default=None)
    is_running = is_in_use(folder, is_active=time.time() - (run.active or 0) < _ACTIVE_S)
    try:
        run.config = saved.read(folder)
    except InputError as error:
        run.notes.append(str(error))
    manifest = _read_checkpoint(run)
    run.steps = _total(run.config, manifest)
    reader = _read_metrics(run, manifest)
    is_damaged = bool(run.notes)
    if reader.bad_lines:
        run.notes.append(f"{run_folder.METRICS} has {reader.bad_lines:,} unreadable line(s)")
    if reader.is_torn and not is_running:
        run.notes.append(f"{run_folder.METRICS} ends in a torn row")

    if is_running:
        run.status = Status.RUNNING
    elif is_damaged or (reader.bad_lines and run.loss is None):
        run.status = Status.DAMAGED
    elif config.parent != folder:
        run.status = Status.SUBMITTED
    elif manifest is None:
        run.status = Status.FINISHED if run.step == run.steps else Status.UNFINISHED
        run.notes.insert(0, "no checkpoint")
    elif run.steps is not None and manifest.progress.step >= run.steps:
        run.status = Status.FINISHED
    elif manifest.progress.stopped and manifest.progress.step == run.step:
        run.status = Status.STOPPED
        run.notes.insert(0, manifest.progress.stopped)
    else:
        run.notes.insert(0, f"resumable from step {manifest.progress.step}")


def _read_checkpoint(run: Summary) -> Manifest | None:
    """The newest checkpoint that looks whole. Its parts are checked by their size only."""
    for path in run_folder.checkpoints(run.folder):
        try:
            manifest = manifests.read(path)
            for part in manifest.parts:
                if not (path / part.file).is_file() or (path / part.file).stat().st_size != part.bytes:
                    raise Damaged(f"{part.file} is missing or has another size")
        except (Damaged, InputError) as error:
            run.notes.append(f"{path.name}: {error}")
        else:
            run.checkpoint = path
            return manifest
    return None


def _read_metrics(run: Summary, manifest: Manifest | None) -> MetricsReader:
    reader = MetricsReader(run.folder / run_folder.METRICS)
    scored_from = manifest.progress.scored_from if manifest else 0
    for row in reader.rows(skim=True):
        run.step = max(run.step, row["step"])
        if row["kind"] == "train":
            run.loss = number(row.get("loss"))
        elif row["kind"] == "eval" and row["step"] >= scored_from:
            run.evaluations.append(row)
    if manifest and manifest.progress.step > run.step:  # A branch has no rows of its own up to its start.
        run.step = manifest.progress.step
    return reader


def _total(config: Tree, manifest: Manifest | None) -> int | None:
    """The updates that the run is to make. For a length in epochs, only a checkpoint tells."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        train = schema.Train(**config["train"])
        if manifest is None:
            return train.steps
        return total_steps(train, manifest.data["samples"], manifest.batch_size, manifest.progress)
    return None
