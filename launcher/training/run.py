"""One rank's run: the updates, and the evaluations and checkpoints between them."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from gacc.launcher.build.job import Job
from gacc.launcher.build.loggers import build_loggers
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.checkpoint.save import Saver
from gacc.launcher.cluster import signals, watchdog
from gacc.launcher.cluster.stop import StopReason
from gacc.launcher.config import load
from gacc.launcher.config.schema import Config
from gacc.launcher.data import order
from gacc.launcher.data.loader import MicroBatch, seed_generators
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import BadSample, InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.trace import phase
from gacc.launcher.report import jsonl, samples, throughput
from gacc.launcher.report.profiler import Profiler
from gacc.launcher.report.records import Logger, Outcome, Plan
from gacc.launcher.report.session import reporting
from gacc.launcher.training import divergence, sampling
from gacc.launcher.training.evaluation import evaluate
from gacc.launcher.training.guards import start as guards
from gacc.launcher.training.restore import restore
from gacc.launcher.training.statistics import Requests
from gacc.launcher.training.step import Step


def _is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0


class Run:
    def __init__(self, job: Job, logger: Logger, saver: Saver | None) -> None:
        self._job, self._logger, self._saver = job, logger, saver
        self._step, self._progress = Step(job), job.state.progress
        world, done = job.world, self._progress.step
        trace = Path(job.config.run.dir or ".", "profile", f"rank-{world.rank}.json")
        self._profiler = Profiler(job.config.profile, job.steps - done, trace, world.device, job.state.engine.wait)
        peak = throughput.peak_flops(world.device, job.root.dtype)
        self._peak_flops = peak and peak * world.size
        self._saved_step = done if self._progress.attempt else None
        self._saved_at = time.monotonic()

    def run(self) -> Outcome:
        """Trains until the last update, or until some rank is asked to stop."""
        try:
            return self._train()
        except BadSample:
            if self._saver is not None and self._progress.step:
                self._save()
                self._saver.finish()
            raise

    def _train(self) -> Outcome:
        job, progress = self._job, self._progress
        stream = job.state.train.stream(progress.position)
        reason = StopReason.FINISHED if progress.step == job.steps else None
        sampling.check(job)
        if reason is None:
            self._evaluate_if_due()  # A stop leaves out the evaluation, to save sooner.
        if progress.attempt == 0:
            guards.before_training(job.root.model, job.state.train, job.world)
        while reason is None:
            guard = guards.watching_the_loss(job.root, job.world) if progress.attempt == 0 else nullcontext()
            with self._profiler.attempt(), guard:
                requests = self.attempt(stream)
            if progress.attempt == 1 and job.state.lora is not None:
                guards.after_first_update(job.root.model, job.world)
            reason = StopReason.FINISHED if progress.step == job.steps else StopReason.SIGNAL if requests.stop else None
            if reason is None:
                best = self._evaluate_if_due() and job.config.checkpoint.keep_best
                if progress.step and (best or requests.save or _is_due(job.config.checkpoint.every, progress.step)):
                    self._save()
        job.state.engine.wait()
        self._profiler.close()
        self._finish()
        return Outcome(progress.step, reason.is_final, progress.loss, progress.scores, reason)

    def _finish(self) -> None:
        """Saves, then makes the last evaluation, so that an error in that loses no training."""
        saver, progress, evaluated = self._saver, self._progress, self._progress.evaluated
        self._save(again=saver is not None and saver.failed())
        is_whole = saver is not None and not saver.failed()  # Waits for the save.
        if progress.step == self._job.steps:
            self._evaluate_if_due()
        if saver is not None:
            if is_whole and progress.evaluated != evaluated:
                saver.add_scores()
            saver.finish()

    def attempt(self, stream: Iterator[list[MicroBatch]]) -> Requests:
        job, progress, world = self._job, self._progress, self._job.world
        watchdog.beat()
        started = time.perf_counter()
        with phase("data"):
            micro_batches = next(stream)
        minutes = job.config.checkpoint.every_minutes or math.inf
        requests = Requests(stop=signals.stop_requested(), save=time.monotonic() - self._saved_at >= 60 * minutes)
        # Dropout depends on the attempt alone, so evaluating or resuming does not disturb it.
        seed = order.seed_of(job.config.seed, progress.attempt, world.rank)
        seed_generators(seed, world.device)
        attempt = self._step.run(micro_batches, progress.step, requests)

        progress.attempt += 1
        progress.position += job.state.train.batch_size
        if attempt.applied:
            progress.step += 1
            progress.trained += job.state.train.batch_size
            progress.loss = attempt.totals.loss
        seconds = time.perf_counter() - started
        self._write(
            "train",
            loss=attempt.totals.loss,
            grad_norm=attempt.grad_norm,
            lr=attempt.lr,
            loss_scale=attempt.loss_scale,
            skipped=not attempt.applied,
            samples=job.state.train.batch_size,
            terms=attempt.totals.terms,
            seconds=seconds,
            **throughput.speed(attempt.totals.tokens, seconds, job.flops_per_token, self._peak_flops),
            peak_memory_bytes=throughput.peak_memory(world.device),
        )
        if divergence.is_fatal(attempt, progress, job.state.scaler, job.config.scaler.max_skips):
            if self._saver is not None:
                self._saver.failed()  # Lets a save that is under way complete.
            seed_generators(seed, world.device)
            raise divergence.explain(job, micro_batches, attempt)
        return attempt.totals.requests

    def _write(self, kind: str, **fields: object) -> None:
        self._logger.write({"kind": kind, "attempt": self._progress.attempt, "step": self._progress.step, **fields})

    def _evaluate_if_due(self) -> bool:
        """Evaluates if that is due, and returns whether it gave the lowest loss so far."""
        job, progress = self._job, self._progress
        due = progress.step == job.steps or _is_due(job.config.eval.every, progress.step)
        if (job.state.eval is None and not job.config.eval.prompts) or not due or progress.evaluated == progress.step:
            return False
        if job.state.eval is not None:
            progress.scores = evaluate(job, guarded=not progress.evaluated)
            self._write("eval", **progress.scores)
        rows, progress.evaluated = sampling.sample(job), progress.step
        if job.world.rank == 0:
            samples.record(Path(job.config.run.dir) if job.config.run.dir else None, progress.step, rows)
        loss = progress.scores.get("eval_loss")
        if loss is None or not loss < (math.inf if progress.best is None else progress.best):
            return False
        progress.best = loss
        return True

    def _save(self, again: bool = False) -> None:
        """Starts a save, once for a step: a resume repeats any attempts that were skipped after it."""
        if self._saver is not None and (again or self._saved_step != self._progress.step):
            self._saver.start()
            self._saved_step, self._saved_at = self._progress.step, time.monotonic()


def train(config: Config, world: World) -> Outcome:
    """One rank of `gacc train`."""
    assert config.run.dir is not None
    folder = Path(config.run.dir)
    with reporting(folder, world.rank, config.log.every, build_loggers(config, world.rank)) as logger:
        job = restore(config, world, folder)
        saver, progress = Saver(job.state, folder, config.checkpoint), job.state.progress
        if world.rank == 0:
            try:
                load.write(config, folder / run_folder.CONFIG)
                # A branch has no rows of its own up to its start.
                logged = Progress() if run_folder.origin(folder).get("step") == progress.step else progress
                jsonl.rewind(folder, logged.attempt, logged.evaluated)
                samples.rewind(folder, logged.evaluated)
            except OSError as error:
                raise InputError(f"Cannot write in {folder}: {error.strerror}. Make room, or move the run.") from None
        logger.open(Plan(folder, job.steps, progress.step, job.summary))
        outcome = Run(job, logger, saver).run()
        logger.close(outcome)
        return outcome
