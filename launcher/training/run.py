"""One rank's run: the updates, and the evaluations and checkpoints between them."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from gacc.launcher.assembly.job import Job
from gacc.launcher.assembly.loggers import build_loggers
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.checkpoint.save import Saver
from gacc.launcher.cluster import signals, watchdog
from gacc.launcher.cluster.stop import StopReason
from gacc.launcher.config import load
from gacc.launcher.config.schema import Config
from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.data.stream import Ended
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import BadSample, InputError, SavesFirst
from gacc.launcher.io import run_folder
from gacc.launcher.io.trace import phase
from gacc.launcher.report import jsonl, samples, throughput
from gacc.launcher.report.profiler import Profiler
from gacc.launcher.report.records import KEY_FIELDS, Logger, Outcome, Plan, Row
from gacc.launcher.report.session import reporting
from gacc.launcher.training import best, divergence, sampling
from gacc.launcher.training.callbacks import CallbackFailed, Callbacks
from gacc.launcher.training.evaluation import evaluate
from gacc.launcher.training.guards import start as guards
from gacc.launcher.training.guards.dropout import DropoutGuard
from gacc.launcher.training.restore import restore
from gacc.launcher.training.statistics import Requests
from gacc.launcher.training.step import Step


def _is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0


class Run:
    def __init__(self, job: Job, logger: Logger, saver: Saver | None) -> None:
        self._job, self._logger, self._saver = job, logger, saver
        self._step, self._progress, self._callbacks = Step(job), job.state.progress, Callbacks(job)
        world, done = job.world, self._progress.step
        trace = Path(job.config.run.dir or ".", "profile", f"rank-{world.rank}.json")
        self._profiler = Profiler(job.config.profile, job.steps - done, trace, world.device, job.state.engine.wait)
        peak = throughput.peak_flops(world.device, job.root.dtype)
        self._peak_flops = peak and peak * world.size
        self._saved_step = done if job.is_resumed else None
        self._saved_at = time.monotonic()
        self._wants_save = False

    def run(self) -> Outcome:
        """Trains until the last update, or until a signal, a callback or `eval.patience` stops it."""
        job, progress = self._job, self._progress
        try:
            with job.changes.following():
                return self._train()
        except SavesFirst as error:
            if self._saver is not None and progress.step:
                self._save()
                self._saver.finish()
            if not isinstance(error, Ended):
                raise
            raise BadSample(
                f"{error} That is enough for {progress.step:,} of the {job.steps:,} updates, of "
                f"{job.state.train.batch_size:,} samples each. Make it longer or repeat it, or lower train.steps."
            ) from None
        except CallbackFailed:
            if self._saver is not None:
                self._saver.wait()  # Lets a save that is under way complete.
            raise

    def _train(self) -> Outcome:
        job, progress = self._job, self._progress
        stream, dropout = job.state.train.stream(progress.position), DropoutGuard(job)
        job.world.gather(None)  # Rank 0 may be slow to open its loggers.
        self._start()
        watchdog.start_clock(job.world)
        first_attempt = progress.attempt
        while (reason := self._end_reason()) is None:
            guard = guards.watching_the_loss(job.root, job.world) if progress.attempt == 0 else nullcontext()
            with dropout.watching(), self._profiler.attempt(), guard:
                requests = self.attempt(stream)
            if progress.attempt == first_attempt + 1 and job.state.lora is not None:
                faults = guards.peft_faults(job.root.model, job.world)
                # A compiled block leaves no trace of which weights it reads.
                job.state.lora.peft_faults = faults if faults or not job.config.compile else None
            if self._end_reason() is not None:
                continue
            if requests.stop:  # This leaves out the evaluation, to save sooner.
                break
            self._evaluate_if_due()
            is_due = self._wants_save or requests.save or _is_due(job.config.checkpoint.every, progress.step)
            if progress.step and is_due and self._end_reason() is None:
                self._save()
        return self._finish(reason or StopReason.SIGNAL)

    def _start(self) -> None:
        """Refuses what would fail later, calls `on_start`, and makes an evaluation that a stop left out."""
        job, progress = self._job, self._progress
        before = progress.evaluated, progress.stopped
        sampling.check(job)
        if self._end_reason() is None:
            best.check(job, callbacks_may_log=self._callbacks.has("on_eval"))
        self._write_row("log", "on_start")
        self._check_patience()
        if self._end_reason() is None:
            self._evaluate_if_due()
        if self._saver is not None and job.is_resumed and before != (progress.evaluated, progress.stopped):
            self._saver.amend()
        if progress.attempt == 0:
            guards.before_training(
                job.root.model, job.state.train, job.world, bool(job.config.accumulation.micro_tokens)
            )
        if self._wants_save:
            self._save()

    def _end_reason(self) -> StopReason | None:
        """Why the run is over, if it is."""
        if self._progress.step == self._job.steps:
            return StopReason.FINISHED
        if self._progress.stopped is None:
            return None
        return StopReason.PATIENCE if self._progress.stopped_by == best.PATIENCE else StopReason.CALLBACK

    def _check_patience(self) -> None:
        if self._end_reason() is None:
            self._stop(best.out_of_patience(self._progress, self._job.config.eval))

    def _stop(self, why: tuple[str, str] | None) -> None:
        """Ends the run for good, if `why` has a key and a reason."""
        if why is not None and self._progress.stopped is None:
            self._progress.stopped_by, self._progress.stopped = why[0], ": ".join(why)

    def _finish(self, reason: StopReason) -> Outcome:
        """Saves, then makes the last evaluation, so that an error in that loses no training."""
        job, saver, progress, evaluated = self._job, self._saver, self._progress, self._progress.evaluated
        job.state.engine.wait()
        self._profiler.close()
        self._save(again=saver is not None and saver.failed())
        if saver is not None:
            saver.wait()
        if reason.is_final:
            self._evaluate_if_due()
        if job.changes.synchronize():  # The evaluation, or a hook after it, has changed weights.
            self._save(again=True)
        if saver is not None:
            if progress.evaluated != evaluated:
                saver.amend()
            saver.finish()
        self._callbacks.run.stop_reason = reason
        lines = {
            "ended by": progress.stopped if reason is not StopReason.FINISHED else None,
            "best": best.describe(progress, job.config.eval),
        }
        self._write_row("log", "on_end")
        return Outcome(
            progress.step,
            reason.is_final,
            progress.loss,
            progress.scores,
            reason,
            folder=self._callbacks.run.folder,
            best=progress.best,
            lines={name: line for name, line in lines.items() if line},
        )

    def attempt(self, stream: Iterator[list[MicroBatch]]) -> Requests:
        job, progress, world = self._job, self._progress, self._job.world
        watchdog.beat()
        started = time.perf_counter()
        with phase("data"):
            micro_batches = next(stream)
        minutes = job.config.checkpoint.every_minutes or math.inf
        requests = Requests(stop=signals.stop_requested(), save=time.monotonic() - self._saved_at >= 60 * minutes)
        # Draws that no sample keys depend on the attempt alone, so evaluating or resuming does not disturb them.
        seed = order.seed_of(job.config.seed, progress.attempt, world.rank)
        seed_generators(seed, world.device)
        attempt = self._step.run(micro_batches, progress.step, requests)

        if progress.attempt == 0 and attempt.applied:
            guards.of_teachers(job.root, attempt.totals.used, job.world)
        progress.attempt += 1
        progress.position += job.state.train.batch_size
        if attempt.applied:
            progress.step += 1
            progress.trained += job.state.train.batch_size
            progress.loss = attempt.totals.loss
        seconds = time.perf_counter() - started
        self._write_row(
            "train",
            "on_update" if attempt.applied else None,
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
                self._saver.wait()  # Lets a save that is under way complete.
            seed_generators(seed, world.device)
            raise divergence.explain(job, micro_batches, attempt)
        return attempt.totals.requests

    def _row(self, kind: str, hook: str | None, /, **fields: object) -> Row:
        """A row, with what the callbacks add to it in `hook`. Their other requests are noted."""
        row = {"kind": kind, "attempt": self._progress.attempt, "step": self._progress.step, **fields}
        if hook is None:
            return row
        asked = self._callbacks.call(hook, row)
        if self._callbacks.has(hook) and hook != "on_end":
            self._step.guard.check_model()
        self._wants_save |= asked.save
        self._stop(asked.stop)
        return row | asked.numbers

    def _write_row(self, kind: str, hook: str | None, /, **fields: object) -> None:
        if (row := self._row(kind, hook, **fields)).keys() - KEY_FIELDS:
            self._logger.write(row)

    def _evaluate_if_due(self) -> None:
        job, progress, settings = self._job, self._progress, self._job.config.eval
        due = self._end_reason() is not None or _is_due(settings.every, progress.step)
        if (job.state.eval is None and not settings.prompts) or not due or progress.evaluated == progress.step:
            return
        if job.state.eval is not None:
            row = self._row("eval", "on_eval", **evaluate(job, guarded=not progress.evaluated))
            is_best = best.record(progress, settings, {name: x for name, x in row.items() if name not in KEY_FIELDS})
            self._logger.write(row)
            self._wants_save |= is_best and job.config.checkpoint.keep_best
            self._check_patience()
        rows, progress.evaluated = sampling.sample(job), progress.step
        if job.world.rank == 0:
            samples.record(Path(job.config.run.dir) if job.config.run.dir else None, progress.step, rows)

    def _save(self, again: bool = False) -> None:
        """Starts a save, once for a step: a resume repeats any attempts that were skipped after it."""
        self._wants_save = False
        self._job.changes.synchronize()
        if self._saver is not None and (again or self._saved_step != self._progress.step):
            self._saver.start()
            self._saved_step, self._saved_at = self._progress.step, time.monotonic()


def train(config: Config, world: World) -> Outcome:
    """One rank of `gacc train`."""
    assert config.run.dir is not None
    folder = Path(config.run.dir)
    with reporting(folder, world.rank, config.log.every, build_loggers(config, world.rank)) as logger:
        job = restore(config, world, folder)
        saver, progress = Saver(job.state, folder, config.checkpoint, config.eval), job.state.progress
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
