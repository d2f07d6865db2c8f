"""A rank's part in `launch.refit`: trying a new layout, keeping one that works, and reporting a failure."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from gacc.launcher.assembly.coupling import why_split_matters
from gacc.launcher.assembly.job import Job
from gacc.launcher.cluster import setback
from gacc.launcher.cluster.refit import spelled
from gacc.launcher.cluster.refit_record import Record, effect_of, merged
from gacc.launcher.cluster.setback import Effect, Memory, Setback
from gacc.launcher.config import load, unset
from gacc.launcher.config.schema import Config
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import GaccError, InputError, SavesFirst
from gacc.launcher.io import run_folder
from gacc.launcher.io.text import first_line
from gacc.launcher.training.guards.layout import ChangesTheResult, try_layout


class Refitting:
    """Every rank makes the same calls. With no `record`, as in a benchmark, they do nothing."""

    def __init__(self, config: Config, world: World, record: Record | None = None) -> None:
        self._config = config
        self._world = world
        self._record = Record() if record is None else record
        self._changes = list(self._record.in_force(config, world.size))
        self._job: Job | None = None
        self._has_started = False
        self._is_tested = False
        self.micro_batches: Sequence[MicroBatch] = ()
        """Those of the latest update."""
        self.repeats_start = self._record.has_started and not self._is_kept()
        """Whether these ranks replace others, which have logged their `on_start`."""

    @classmethod
    def of_run(cls, config: Config, world: World) -> "Refitting":
        if not config.launch.refit:
            return cls(config, world)
        return cls(config, world, world.broadcast_object(Record.read(config) if world.rank == 0 else None))

    def kept_config(self) -> Config:
        """The config without the changes that have yet to make an update."""
        return unset.choose(self._config, self._record.kept().values(self._config, self._world.size))

    def adopt(self, job: Job) -> None:
        self._job = job
        if self._changes:
            job.summary["refitted"] = f"{spelled(merged(self._changes))}, after running out of memory"

    def try_out(self, job: Job) -> None:
        """Raises if a new change would alter this task's result. Call it after `on_start`."""
        self._has_started = True
        effects = {effect_of(change.setting) for change in self._changes} - {"storage"}
        effects -= {effect_of(change.setting) for change in self._changes if change.is_tested}
        if effects:
            try_layout(job, effects)
        self._is_tested = True

    def _is_kept(self) -> bool:
        return all(change.is_kept for change in self._changes)

    def keep(self) -> None:
        """Makes the layout the run's own, now that it has worked."""
        if self._is_kept():
            return
        for change in self._changes:
            change.is_tested = True
            change.is_kept = True
        self._record.has_started = False
        if self._world.rank == 0:
            with contextlib.suppress(OSError, InputError):  # A resume then only repeats the trial.
                self._record.write(self._config)
                load.write(self._config, Path(str(self._config.run.dir)) / run_folder.CONFIG)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Attaches a `Setback` to a lack of memory, and to an error that a changed layout may have caused."""
        try:
            yield
        except Exception as error:
            memory = setback.memory_of(error)
            is_suspect = bool(self._changes) and not isinstance(error, SavesFirst)
            if self._config.launch.refit and (memory is not None or is_suspect):
                setback.attach(error, self._setback(error, memory))
            raise

    def _setback(self, error: Exception, memory: Memory | None) -> Setback:
        phase = setback.phase_of(error)
        summary = _in_one_line(error)
        if memory is not None:
            summary = f"rank {self._world.rank} ran out of memory while {phase}: {summary}"
        micro_batches = self.micro_batches if phase == "training" else ()
        largest = max(micro_batches, key=lambda each: each.tokens, default=MicroBatch())
        return Setback(
            summary,
            memory,
            phase,
            barred=self._barred(error),
            has_started=self._has_started,
            is_tested=self._is_tested or (memory is not None and phase == "trying two samples"),
            most_tokens=largest.tokens,
            is_one_sample=largest.tokens > 0 and len(largest.indices) == 1,
            largest_sizes={} if self._job is None else dict(self._job.largest_sizes),
        )

    def _barred(self, error: Exception) -> dict[Effect, str]:
        """What this rank knows to change the result. Telling it now spares the job a start that is then refused."""
        if isinstance(error, ChangesTheResult):
            return dict.fromkeys(error.effects, str(error))
        why = None if self._job is None else why_split_matters(self._job.root)
        return {} if why is None else {"split": why}


def _in_one_line(error: Exception) -> str:
    while isinstance(error, GaccError) and isinstance(error.__cause__, Exception):  # Its own message has a traceback.
        error = error.__cause__
    if isinstance(error, GaccError):
        return " ".join(str(error).split())
    return f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
