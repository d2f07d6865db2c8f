"""The guards around a run's first update and first evaluation. The shipped tasks need none."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from gacc.launcher import order
from gacc.launcher.assemble import Job
from gacc.launcher.guards.averaging import is_mean
from gacc.launcher.guards.randomness import COUPLED, unseeded
from gacc.launcher.samples import Feed, MicroBatch, split

log = logging.getLogger(__name__)


def _is_shipped(job: Job) -> bool:
    return type(job.root.task).__module__.startswith("gacc.")


def _warn(job: Job, findings: Iterable[str | None]) -> None:
    """Rank 0 shows what any rank found. In a pipeline only the last stage sees the loss."""
    for finding in dict.fromkeys(each for own in job.mesh.world.gather(list(findings)) for each in own if each):
        log.warning(finding)


def _batch_norm(job: Job) -> str | None:
    sizes = split(job.train.accumulation, job.batch_size, job.train.ranks)
    for name, module in job.root.model.named_modules() if len(sizes) * len(sizes[0]) > 1 else ():
        if isinstance(module, _BatchNorm) and module.training:
            return f"{name or 'The model'} is a {type(module).__name__}, which sees only a micro-batch, {COUPLED}."
    return None


def _unseeded(feed: Feed) -> str | None:
    draws = list(zip(*order.draw(feed.seed, len(feed.samples), feed.shuffle, 0, 2), strict=True))
    with contextlib.suppress(Exception):  # A task that cannot bear the trial may still train.
        return unseeded(feed.task, feed.samples, draws)
    return None


def before_training(job: Job) -> None:
    if not _is_shipped(job):
        _warn(job, [_unseeded(job.train) if job.mesh.world.rank == 0 else None, _batch_norm(job)])


@contextlib.contextmanager
def watching_the_loss(job: Job) -> Iterator[None]:
    """Warns if the first loss of several terms, in the attempt that it encloses, is a mean."""
    if _is_shipped(job):
        yield
        return
    findings: list[str] = []

    def look(_: object, inputs: tuple[Any, ...], loss: Any) -> None:
        batch = inputs[0 if job.root.stage is None else 1]
        if not isinstance(loss, Tensor) or loss.numel() != 1 or (terms := int(job.root.task.count(batch))) < 2:
            return
        hook.remove()
        rows = {len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.dim()}
        if is_mean(loss, {terms, *rows} - {1}):
            findings.append(
                "The task's `loss` looks like a mean, and gacc divides it by `count` again. Its value and gradients "
                f'are then too small, {COUPLED}. Return the sum, as with reduction="sum".'
            )

    hook = (job.root if job.root.stage is None else job.root.stage).register_forward_hook(look)
    with hook:
        yield
    _warn(job, findings)


@torch.no_grad()
def compare_metrics(job: Job) -> None:
    """Scores a few samples once and twice over, which doubles a sum. The model must be in eval mode."""
    if _is_shipped(job) or job.eval is None:
        return
    feed = job.eval
    half = max(split(feed.accumulation, job.batch_size, feed.ranks)[0][0] // 2, 1)
    indices, seeds = order.draw(feed.seed, len(feed.samples), False, 0, half)

    def scores(times: int) -> dict[str, float]:
        batch = feed.task.collate([feed.samples[index] for index in indices * times], seeds * times)
        return {name: total.item() for name, total in job.loop.runner.evaluate(MicroBatch(batch)).items()}

    once, twice = scores(1), scores(2)
    _warn(
        job,
        (
            f"The task's metric {name} is the same for samples and for each of them twice, so it is no sum, and "
            "gacc divides it by `count` all the same. Return its sum over the batch."
            for name, value in once.items()
            if name != "eval_loss" and abs(twice.get(name, 0) - value) < 0.01 * abs(value)
        ),
    )
