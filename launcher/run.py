"""One rank's run: the updates, and what happens between them."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from gacc.launcher import divergence, order
from gacc.launcher.assemble import Job, assemble
from gacc.launcher.cluster.world import World
from gacc.launcher.config.schema import Config
from gacc.launcher.evaluate import evaluate
from gacc.launcher.loop import Attempt
from gacc.launcher.report.records import Logger, Outcome, Plan, Row
from gacc.launcher.report.session import reporting
from gacc.launcher.samples import seed_generators


@dataclass
class Progress:
    attempt: int = 0
    step: int = 0
    position: int = 0
    """Samples taken from the stream."""
    streak: divergence.Streak = field(default_factory=divergence.Streak)


def _row(job: Job, progress: Progress, attempt: Attempt, seconds: float) -> Row:
    return {
        "kind": "train",
        "attempt": progress.attempt,
        "step": progress.step,
        "loss": attempt.totals.loss,
        "grad_norm": attempt.grad_norm,
        "lr": attempt.lr,
        "loss_scale": attempt.loss_scale,
        "skipped": not attempt.applied,
        "samples": job.batch_size,
        "terms": attempt.totals.terms,
        "seconds": seconds,
    }


def _is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0


def run(job: Job, logger: Logger) -> Outcome:
    config, world, progress = job.config, job.mesh.world, Progress()
    stream = job.train.stream(progress.position, job.batch_size)
    loss: float | None = None
    scores: dict[str, float | None] = {}
    while progress.step < job.steps:
        started = time.perf_counter()
        micro_batches = next(stream)
        # Dropout depends on the attempt alone, so evaluating or resuming does not disturb it.
        seed = order.seed_of(config.seed, progress.attempt, world.rank)
        seed_generators(seed, world.device)
        attempt = job.loop.step(micro_batches, progress.step)
        progress.attempt += 1
        progress.step += attempt.applied
        progress.position += job.batch_size
        logger.write(_row(job, progress, attempt, time.perf_counter() - started))

        if progress.streak.is_fatal(job, attempt):
            seed_generators(seed, world.device)
            raise divergence.explain(job, micro_batches, attempt, progress.streak)
        if attempt.applied:
            loss = attempt.totals.loss
            if job.eval is not None and (progress.step == job.steps or _is_due(config.eval.every, progress.step)):
                scores = evaluate(job)
                logger.write({"kind": "eval", "attempt": progress.attempt, "step": progress.step, **scores})
    job.loop.engine.wait()
    return Outcome(progress.step, loss=loss, scores=scores)


def train(config: Config, world: World) -> Outcome:
    assert config.run.dir is not None
    folder = Path(config.run.dir)
    with reporting(folder, world.rank, config.log.every) as logger:
        job = assemble(config, world)
        logger.open(Plan(folder, job.steps, 0, job.summary))
        outcome = None
        try:
            outcome = run(job, logger)
        finally:
            logger.close(outcome)
        return outcome
