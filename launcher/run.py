"""One rank's run: the updates, and the evaluations and checkpoints between them."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from gacc.launcher import divergence, gauges, order
from gacc.launcher.assemble import Job
from gacc.launcher.checkpoint import resume
from gacc.launcher.checkpoint.save import Saver
from gacc.launcher.cluster import signals, watchdog
from gacc.launcher.cluster.world import World
from gacc.launcher.config import load, saved
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.evaluate import evaluate
from gacc.launcher.guards import start as guards
from gacc.launcher.profile import Tracer, phase
from gacc.launcher.progress import Progress
from gacc.launcher.report import jsonl, trackers
from gacc.launcher.report.records import Logger, Outcome, Plan
from gacc.launcher.report.session import reporting
from gacc.launcher.samples import MicroBatch, seed_generators
from gacc.launcher.tally import Wishes


def _is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0


class Run:
    def __init__(self, job: Job, progress: Progress, logger: Logger, saver: Saver | None) -> None:
        self._job = job
        self._progress = progress
        self._logger = logger
        self._saver = saver
        world, folder = job.mesh.world, Path(job.config.run.dir or ".")
        trace = folder / "profile" / f"rank-{world.rank}.json"
        self._tracer = Tracer(job.config.profile, job.steps - progress.step, trace, world.device, job.loop.engine.wait)
        peak = gauges.peak_flops(world.device, job.root.dtype)
        self._peak_flops = peak and peak * world.size
        self._saved_step = progress.step if progress.attempt else None
        self._saved_at = time.monotonic()

    def to_the_end(self) -> Outcome:
        """Or to the first update in which some rank has been asked to stop."""
        job, progress = self._job, self._progress
        stream = job.train.stream(progress.position, job.batch_size)
        if progress.step < job.steps:
            self._evaluate_if_due()  # A stop leaves out the evaluation, to save sooner.
        if progress.attempt == 0:
            guards.before_training(job)
        while progress.step < job.steps:
            with self._tracer.attempt(), guards.watching_the_loss(job) if progress.attempt == 0 else nullcontext():
                wishes = self.attempt(stream)
            if wishes.stop or progress.step == job.steps:
                break
            best = self._evaluate_if_due() and job.config.checkpoint.keep_best
            if progress.step and (best or wishes.save or _is_due(job.config.checkpoint.every, progress.step)):
                self._save()
        job.loop.engine.wait()
        self._tracer.close()
        self._finish()
        return Outcome(progress.step, progress.step == job.steps, progress.loss, progress.scores)

    def _finish(self) -> None:
        """The last evaluation comes after the last save, so that an error in it loses no training."""
        saver, progress = self._saver, self._progress
        if saver is None:
            self._evaluate_if_last()
            return
        self._save(again=saver.failed())
        whole = not saver.failed()  # Waits for the save.
        if self._evaluate_if_last() and whole:
            saver.add_scores(progress)
        saver.finish()

    def _evaluate_if_last(self) -> bool:
        """Returns whether it made an evaluation."""
        before = self._progress.evaluated
        if self._progress.step == self._job.steps:
            self._evaluate_if_due()
        return self._progress.evaluated != before

    def attempt(self, stream: Iterator[list[MicroBatch]]) -> Wishes:
        job, progress, world = self._job, self._progress, self._job.mesh.world
        watchdog.beat()
        started = time.perf_counter()
        with phase("data"):
            micro_batches = next(stream)
        minutes = job.config.checkpoint.every_minutes or math.inf
        wishes = Wishes(stop=signals.stop_requested(), save=time.monotonic() - self._saved_at >= 60 * minutes)
        # Dropout depends on the attempt alone, so evaluating or resuming does not disturb it.
        seed = order.seed_of(job.config.seed, progress.attempt, world.rank)
        seed_generators(seed, world.device)
        attempt = job.loop.step(micro_batches, progress.step, wishes)

        progress.attempt += 1
        progress.position += job.batch_size
        if attempt.applied:
            progress.step += 1
            progress.trained += job.batch_size
            progress.loss = attempt.totals.loss
        seconds = time.perf_counter() - started
        self._write(
            "train",
            loss=attempt.totals.loss,
            grad_norm=attempt.grad_norm,
            lr=attempt.lr,
            loss_scale=attempt.loss_scale,
            skipped=not attempt.applied,
            samples=job.batch_size,
            terms=attempt.totals.terms,
            seconds=seconds,
            **gauges.speed(attempt.totals.tokens, seconds, job.flops_per_token, self._peak_flops),
            peak_memory_bytes=gauges.peak_memory(world.device),
        )
        if divergence.is_fatal(job, attempt, progress):
            if self._saver is not None:
                self._saver.failed()  # Lets a save that is under way complete.
            seed_generators(seed, world.device)
            raise divergence.explain(job, micro_batches, attempt, progress)
        return attempt.totals.wishes

    def _write(self, kind: str, **fields: object) -> None:
        self._logger.write({"kind": kind, "attempt": self._progress.attempt, "step": self._progress.step, **fields})

    def _evaluate_if_due(self) -> bool:
        """Returns whether it gave the lowest loss so far."""
        job, progress = self._job, self._progress
        due = progress.step == job.steps or _is_due(job.config.eval.every, progress.step)
        if job.eval is None or not due or progress.evaluated == progress.step:
            return False
        progress.scores, progress.evaluated = evaluate(job, guarded=not progress.evaluated), progress.step
        self._write("eval", **progress.scores)
        loss = progress.scores["eval_loss"]
        if loss is None or not loss < (math.inf if progress.best is None else progress.best):
            return False
        progress.best = loss
        return True

    def _save(self, again: bool = False) -> None:
        """Once for a step: a resume repeats any attempts that were skipped after it."""
        if self._saver is not None and (again or self._saved_step != self._progress.step):
            self._saver.start(self._progress)
            self._saved_step, self._saved_at = self._progress.step, time.monotonic()


def train(config: Config, world: World) -> Outcome:
    assert config.run.dir is not None
    folder = Path(config.run.dir)
    with reporting(folder, world.rank, config.log.every, trackers.chosen(config, world.rank)) as logger:
        job, progress = resume.prepare(config, world, folder)
        saver = Saver(job, folder)
        if world.rank == 0:
            try:
                load.write(config, folder / saved.CONFIG)
                jsonl.rewind(folder, progress.attempt, progress.evaluated)
            except OSError as error:
                raise InputError(f"Cannot write in {folder}: {error.strerror}. Make room, or move the run.") from None
        logger.open(Plan(folder, job.steps, progress.step, job.summary))
        outcome = Run(job, progress, logger, saver).to_the_end()
        logger.close(outcome)
        return outcome
