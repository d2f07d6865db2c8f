"""Warning of a loss or a metric that is a mean, where gacc needs a sum.

A sum doubles when each sample is given twice, and a mean does not.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gacc.launcher.assembly.job import Job
from gacc.launcher.data import order
from gacc.launcher.data.fetching import copied, seed_generators
from gacc.launcher.data.loader import BatchLoader, MicroBatch
from gacc.launcher.engine.watch import fingerprint
from gacc.launcher.strategies.batch_loss import BatchLoss
from gacc.launcher.task import Batch
from gacc.launcher.training.guards import findings, trial
from gacc.launcher.training.guards.parameters import outside_the_model
from gacc.launcher.training.guards.randomness import COUPLED

LossOfCopies = Callable[[int], float]
"""From a number of copies of some samples to their loss. It is NaN if it cannot be taken."""

_MOST_GROWTH = 1.75
"""When the samples double, a sum doubles. A mean stays, or with in-batch negatives grows 1.5 times at most."""
_MOST_NOISE = 1.1
"""The most that the values of a mean differ by, if the loss draws random numbers."""


def is_mean(loss_of: LossOfCopies, copies: int = trial.MOST_SAMPLES) -> bool:
    """Whether a loss fails to double from `copies` copies of its samples to twice as many."""
    few = abs(loss_of(copies))
    again = abs(loss_of(copies))
    many = abs(loss_of(2 * copies))
    if not math.isfinite(few + again + many):
        return False
    if math.isclose(few, again, rel_tol=1e-3):
        return many < _MOST_GROWTH * few
    return max(few, again, many) < _MOST_NOISE * min(few, again, many)


def _looks_like_a_mean(method: str, harm: str = "") -> str:
    return (
        f"The task's `{method}` looks like a mean, and gacc divides it by `count` again. Its value and gradients "
        f'are then too small{harm}. Return the sum, as with reduction="sum".'
    )


class LossGuard:
    """Every rank makes one before a run's first update, and calls `check` right after that update's step.

    The trial waits for the update, which shows whether the loss changes weights. A trial of such a loss would change
    the run, so it gets none.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._seeds = itertools.count(order.seed_of(job.config.seed))
        self._sample = None if isinstance(job.runner, BatchLoss) else self._sample_with_terms()
        job.changes.synchronize()  # What a callback has changed so far is not the loss's doing.
        self._outside_weights = self._fingerprint_outside_weights()

    def _sample_with_terms(self) -> trial.Sample | None:
        """One of the first update's samples. It is taken now, since a stream forgets the samples that it has given."""
        loader = self._job.state.train
        with contextlib.suppress(Exception):  # The update reports a sample that cannot be read.
            candidates = trial.samples(loader, min(loader.batch_size, trial.MOST_SAMPLES))
            with trial.running(self._job):
                for sample, seed in candidates:
                    if loader.task.count(trial.collate(loader.task, [(sample, seed)])):
                        return copied(sample), seed
        return None

    def _fingerprint_outside_weights(self) -> list[float]:
        """The engine does not watch the task's own weights outside the model, such as a moving average of it."""
        outside = outside_the_model(self._job.root.task, self._job.root.model)
        dense = [p for _, p in outside if type(p) is torch.nn.Parameter and p.layout == torch.strided and not p.is_meta]
        return [fingerprint(parameter).item() for parameter in dense]

    def check(self, micro_batches: Sequence[MicroBatch]) -> None:
        job = self._job
        if isinstance(job.runner, BatchLoss):
            rows = job.runner.example_rows
            found = rows is not None and is_mean(lambda copies: self._batch_loss_of(rows, copies))
            findings.warn(job.world, [_looks_like_a_mean("batch_loss")] if found else [])
        elif self._may_try(micro_batches) and self._loss_is_mean():
            findings.warn(job.world, [_looks_like_a_mean("loss", f", {COUPLED}")])

    def _may_try(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """Whether a trial is harmless, and of use: the mean of a single term is its sum."""
        job = self._job
        changed_model = job.changes.synchronize()
        changed_outside = any(job.world.gather(self._fingerprint_outside_weights() != self._outside_weights))
        has_several_terms = any(job.world.gather(any(each.terms > 1 for each in micro_batches)))
        return has_several_terms and trial.has_room_for_two(job) and not changed_model and not changed_outside

    def _loss_is_mean(self) -> bool:
        once = self._loss_of(1)
        if math.isnan(once) or math.isclose(self._loss_of(2), 2 * once, rel_tol=0.05):
            return False  # A sound task costs no more than these two small forwards.
        return is_mean(self._loss_of, trial.size(self._job, self._job.state.train))

    def _loss_of(self, copies: int) -> float:
        """The loss of copies of the sample. All the ranks run it and get one answer, so they stay in step."""
        job = self._job
        loss = None
        with trial.running(job), job.root.forgiving():
            batch = self._batch_of(copies)
            if all(job.world.gather(batch is not None)):
                seed_generators(next(self._seeds), job.world.device)
                loss = job.runner.call(MicroBatch(batch), "loss")
        value = loss.item() if isinstance(loss, Tensor) and loss.numel() == 1 else math.nan
        return float(job.world.gather(value)[-1])  # The last rank runs the end of the model.

    def _batch_of(self, copies: int) -> Batch | None:
        """None if the task cannot collate copies of the sample, or does not count each of them."""
        if self._sample is None:
            return None
        task = self._job.root.task
        with contextlib.suppress(Exception):
            batch = trial.collate(task, [self._sample] * copies)
            if task.count(batch) == copies * task.count(trial.collate(task, [self._sample])):
                return batch
        return None

    def _batch_loss_of(self, rows: dict[str, Tensor], copies: int) -> float:
        """The `batch_loss` of copies of some rows. No model runs for it."""
        job = self._job
        seed_generators(next(self._seeds), job.world.device)
        with trial.running(job), contextlib.suppress(Exception):  # It may need a certain number of rows.
            return job.root.batch_loss({name: torch.cat([column] * copies) for name, column in rows.items()}).item()
        return math.nan


def check_metrics(job: Job, loader: BatchLoader) -> None:
    """Warns of a metric that is the same for a few samples and for each of them twice."""
    if not trial.has_room_for_two(job):
        return
    samples = trial.samples(loader, trial.size(job, loader))

    def scores_of(copies: int) -> dict[str, float]:
        with trial.running(job):
            sums = job.runner.evaluate(MicroBatch(trial.collate(loader.task, samples * copies)))
        return {name: total.item() for name, total in sums.items()}

    once = scores_of(1)
    twice = scores_of(2)
    messages = []
    for name, value in once.items():
        if name != "eval_loss" and abs(twice.get(name, 0) - value) < 0.01 * abs(value):
            messages.append(
                f"The task's metric {name} is the same for samples and for each of them twice, so it is no sum, and "
                "gacc divides it by `count` all the same. Return its sum over the batch."
            )
    findings.warn(job.world, messages)
