"""One rank of `gacc check`. Rank 0 also runs the plain side."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

from gacc.launcher import order
from gacc.launcher.assemble import Job, assemble
from gacc.launcher.check import contract, dropout, formulas
from gacc.launcher.check.judge import Judge
from gacc.launcher.check.observe import Observer
from gacc.launcher.check.plain import Draws, Plain
from gacc.launcher.check.verdict import Verdict
from gacc.launcher.cluster.world import World
from gacc.launcher.config.schema import Config
from gacc.launcher.making import dataset, make_model, make_task
from gacc.launcher.samples import split
from gacc.ops import fused

LOWEST_PEAK = 1e-3
SKIPS = 32
"""Enough for a dynamic scale to fall from its highest to 1."""


def _plain(job: Job) -> Plain:
    """A task and a model of its own, which the engine has never touched."""
    task = make_task(job.config)
    samples = dataset(task, "train")
    assert samples is not None
    model = make_model(job.config, task)
    dropout.switch_off(model)
    return Plain(task, model, samples, job.mesh.world.device, job.root.dtype)


def _draws(job: Job, start: int, count: int) -> Draws:
    indices, seeds = order.draw(job.config.seed, len(job.train.samples), job.config.data.shuffle, start, count)
    return list(zip(indices, seeds, strict=True))


def _micro_batches(job: Job, attempt: int) -> list[list[Draws]]:
    stream = iter(_draws(job, attempt * job.batch_size, job.batch_size))
    sizes = split(job.train.accumulation, job.batch_size, job.train.ranks)
    return [[list(itertools.islice(stream, size)) for size in row if size] for row in sizes]


def _visible_rates(job: Job, updates: int) -> list[float]:
    """The schedule's, raised if need be: a warm-up's first changes are lost in the weights' last digits."""
    rates = [job.loop.rate(min(step, job.steps - 1)) for step in range(updates)]
    peak = max(job.config.optimizer.lr, LOWEST_PEAK, *rates)
    return [rate * peak / max(rates) if max(rates) > 0 else peak for rate in rates]


def _describe(job: Job, rates: list[float]) -> dict[str, str]:
    lines = {name: text for name, text in job.summary.items() if name != "updates"}
    lines["rates"] = ", ".join(f"{rate:.3g}" for rate in rates)
    if job.config.optimizer.target not in formulas.KNOWN:
        lines["not compared"] = "your optimizer's formula: its changes are compared with its own on whole tensors"
    return lines


def _run(config: Config, world: World, updates: int, part_size: int) -> Verdict:
    job = assemble(config, world)
    dropout.switch_off(job.root.model)
    rates = _visible_rates(job, updates)
    job.loop.rate = rates.__getitem__
    lines, observer = _describe(job, rates), Observer(job)

    judge = None
    if world.rank == 0:
        plain = _plain(job)
        judge = Judge(job, plain, rates.__getitem__, part_size)
        with fused.using("plain"):
            finding = contract.examine(plain, _draws(job, 0, contract.SAMPLES))
        if finding.sound:
            lines["loss"] = finding.text
        else:
            judge.faults.append(finding.text)

    def faulty(work: Callable[[Judge], None]) -> bool:
        if judge is not None:
            with fused.using("plain"):
                work(judge)
        return world.share(judge is not None and bool(judge.faults))

    stop = faulty(partial(Judge.start, state=observer.state()))
    stream, attempt, step = job.train.stream(0, job.batch_size), 0, 0
    while not stop and step < updates and attempt - step < SKIPS:
        seen = observer.attempt(next(stream), step)
        stop = faulty(partial(Judge.attempt, seen=seen, micro_batches=_micro_batches(job, attempt)))
        attempt, step = attempt + 1, step + seen.attempt.applied
    if judge is None:
        return Verdict(step)
    if not stop and step < updates:
        judge.faults.append(
            f"{SKIPS} attempts were skipped, so only {step} of {updates} updates were compared. The table says why."
        )
    return Verdict(step, lines=lines, differences=judge.differences, faults=judge.faults)


def check(config: Config, world: World, updates: int, part_size: int) -> Verdict:
    with dropout.functional_off(), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        return _run(config, world, updates, part_size)
