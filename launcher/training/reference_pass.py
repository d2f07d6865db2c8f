"""Computing the reference's log-probabilities with the model itself, before the updates that need them.

The pass takes the very micro-batches that training will, so the two round alike and the first rewards are 0. It covers
the rest of the run and the evaluation data. Values are missing later only if the run is lengthened, gets other data or
skips updates. The model then borrows its starting weights.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from gacc.launcher.assembly.job import Job
from gacc.launcher.checkpoint import references as stored
from gacc.launcher.checkpoint.references import Origin
from gacc.launcher.cluster import setback, signals, watchdog
from gacc.launcher.data.loader import BatchLoader, MicroBatch
from gacc.launcher.data.mix import Mix
from gacc.launcher.distributed.mesh import TOKENS
from gacc.launcher.io import text
from gacc.launcher.io.progress import progress
from gacc.launcher.model.modes import evaluating
from gacc.launcher.task import Batch
from gacc.launcher.task.abilities import traits
from gacc.launcher.task.comparing import HasReference
from gacc.launcher.training import starting_weights

log = logging.getLogger(__name__)

KEEP_SECONDS = 30.0
"""The most work that a kill loses."""
_SHAPING = ("model", "lora", "precision")
"""The config's keys that decide what the starting weights compute."""


class ReferencePass:
    """Every rank makes the same calls. They do nothing for a task that has no reference."""

    def __init__(self, job: Job, folder: Path | None = None, writes: bool = False) -> None:
        """`folder` is the run whose stored values it takes, and with `writes` adds to."""
        self._job = job
        self._task = cast(HasReference, job.root.task)
        self._folder = folder
        self._writes = writes and folder is not None and job.world.rank == 0
        self._covered: float = math.inf if job.state.references is None else 0
        """The position in the training data up to which nothing is missing."""
        self._is_open = False
        self._first_step = 0
        """The step at which the model has the reference's weights."""
        self._computed = 0
        self._seconds = 0.0

    def lacks(self, position: int) -> bool:
        """Whether the update that starts there may lack values."""
        return position + self._job.state.train.batch_size > self._covered

    def cover(self, position: int, updates: int, step: int) -> bool:
        """Makes sure of the values for that many updates from `position` on, and at first for the evaluation data.

        `step` is the number of updates that the model's weights have had. False if a signal cut it short.
        """
        state = self._job.state
        if state.references is None:
            return True
        size = state.train.batch_size
        loaders = []
        if not self._is_open:
            self._open(step)
            loaders = [] if state.eval is None else _by_source(state.eval)
        needed = int(min(updates, _updates_with_all_samples(state.train, position)))
        known = int(min(max(self._covered - position, 0) / size, needed))
        training: Iterable[Sequence[MicroBatch]] = ()
        if known < needed:
            training = itertools.islice(state.train.stream(position + known * size), needed - known)
        held_out = itertools.chain.from_iterable(loader.once() for loader in loaders)
        total = needed - known + sum(math.ceil(len(loader.samples) / size) for loader in loaders)
        with setback.during("evaluating"):
            is_whole = self._run(itertools.chain(training, held_out), total, step == self._first_step)
        self._covered = math.inf if needed < updates else position + needed * size
        return is_whole

    def report(self) -> None:
        """Logs what has been computed since the last report."""
        if self._computed:
            seconds = text.duration(self._seconds)
            log.info("Computed the reference's log-probabilities of %s replies in %s", f"{self._computed:,}", seconds)
        self._computed = 0
        self._seconds = 0.0

    def _open(self, step: int) -> None:
        references = self._job.state.references
        assert references is not None
        earlier = references.origin
        if earlier is None and step:
            self._first_step = step
            log.info("The weights were trained with no reference so far, so those of step %d are the reference.", step)
        if step == self._first_step:
            references.origin = self._identify(references.checkpoint if earlier is None else earlier.checkpoint)
        self._is_open = True
        if self._folder is not None and references.origin is not None:
            entries = stored.read(self._folder, references.origin) if self._job.world.rank == 0 else stored.NONE
            references.extend(self._job.world.broadcast_object(entries))

    def _identify(self, checkpoint: str | None) -> Origin:
        """The origin of a reference whose weights the model has now."""
        state = self._job.state
        checksum = starting_weights.checksum(self._job)
        settings = [state.config[key] for key in _SHAPING]
        about = json.dumps([checksum, settings, None if state.lora is None else state.lora.base], sort_keys=True)
        return Origin(hashlib.sha256(about.encode()).hexdigest()[:16], checksum, checkpoint)

    @torch.no_grad()
    def _run(self, updates: Iterable[Sequence[MicroBatch]], total: int, is_at_start: bool) -> bool:
        job = self._job
        references = job.state.references
        assert references is not None
        started = time.monotonic()
        kept_at = started
        has_weights = is_at_start
        is_stopped = False
        job.world.gather(None)  # Start-up may take longer on one rank, and the clock must not count that.
        with contextlib.ExitStack() as stack:
            stack.enter_context(watchdog.clock(is_running=True))
            stack.enter_context(evaluating(job.root))
            bar = stack.enter_context(progress("Computing the reference's log-probabilities", total))
            for micro_batches in updates:
                watchdog.beat()
                wants = job.world.gather((self._missing(micro_batches), signals.stop_requested()))
                is_stopped = any(stop for _, stop in wants)
                if is_stopped:
                    break
                missing = set().union(*(numbers for numbers, _ in wants))
                if missing and not has_weights:
                    assert references.origin is not None
                    stack.enter_context(starting_weights.restored(job, references.origin))
                    has_weights = True
                if missing:
                    for values in job.world.gather(self._compute(micro_batches, sorted(missing))):
                        references.add(values)
                if time.monotonic() - kept_at >= KEEP_SECONDS:
                    self._keep()
                    kept_at = time.monotonic()
                if job.world.rank == 0:
                    bar(1)
            self._keep()
        job.world.gather(None)  # Rank 0 may be slow to write.
        self._seconds += time.monotonic() - started
        return not is_stopped

    def _scored(self, micro_batch: MicroBatch) -> Sequence[Batch]:
        return () if micro_batch.batch is None else self._task.scored_batches(micro_batch.batch)

    def _missing(self, micro_batches: Sequence[MicroBatch]) -> set[int]:
        """Which of a micro-batch's scored batches lack a value, in any of this rank's."""
        references = self._job.state.references
        assert references is not None
        missing = set()
        for micro_batch in micro_batches:
            for number, batch in enumerate(self._scored(micro_batch)):
                if not micro_batch.filler and not references.has_all(keys_of(batch)):
                    missing.add(number)
        return missing

    def _compute(self, micro_batches: Sequence[MicroBatch], numbers: Sequence[int]) -> dict[int, float]:
        """This rank's values. All the ranks run the same number of forwards, as they must at stage 3."""
        job = self._job
        found = []
        for micro_batch, number in itertools.product(micro_batches, numbers):
            if micro_batch.batch is None:
                continue
            batch = self._scored(micro_batch)[number]
            values = job.runner.call(micro_batch._replace(batch=batch), "log_probs")
            if values is not None and not micro_batch.filler and job.state.mesh.index(*TOKENS) == 0:
                found.append((keys_of(batch), values))
        return {key: value for keys, values in found for key, value in zip(keys, values.tolist(), strict=True)}

    def _keep(self) -> None:
        """Writes the new values."""
        references = self._job.state.references
        assert references is not None
        entries = references.settle()
        if len(entries) and self._writes:
            assert self._folder is not None and references.origin is not None
            stored.write(self._folder, references.origin, entries)
        self._computed += len(entries)


def keys_of(batch: Batch) -> Sequence[int]:
    return cast(Sequence[int], batch["reference_keys"])


def _updates_with_all_samples(loader: BatchLoader, position: int) -> float:
    """The updates from `position` on after which no later one has anything new."""
    if isinstance(loader.samples, Mix) or traits(loader.task).takes_previous:
        return math.inf
    epoch = len(loader.samples)
    end_of_a_whole_epoch = (math.ceil(position / epoch) + 1) * epoch
    return math.ceil((end_of_a_whole_epoch - position) / loader.batch_size)


def _by_source(loader: BatchLoader) -> list[BatchLoader]:
    """An evaluation takes the sources of a mix one after another."""
    if not isinstance(loader.samples, Mix):
        return [loader]
    return [replace(loader, samples=source.samples) for source in loader.samples.sources.values()]
