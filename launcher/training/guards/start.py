"""The guards around a run's first update and first evaluation."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gacc.launcher.data.fetching import fetch
from gacc.launcher.data.loader import BatchLoader, MicroBatch
from gacc.launcher.distributed.world import World
from gacc.launcher.model import batch_norm, dropout, peft_limits
from gacc.launcher.model.patching import patched
from gacc.launcher.model.root import Root
from gacc.launcher.strategies.runner import Runner
from gacc.launcher.task import Task, has_batch_loss, is_shipped, takes
from gacc.launcher.training.guards.averaging import is_mean
from gacc.launcher.training.guards.randomness import COUPLED, unseeded

log = logging.getLogger(__name__)


def _warn(world: World, findings: Iterable[str | None]) -> None:
    """Logs on every rank what any rank found. In a pipeline only the last stage sees the loss."""
    for finding in dict.fromkeys(each for own in world.gather(list(findings)) for each in own if each):
        log.warning(finding)


def _batch_norm(model: nn.Module, loader: BatchLoader, is_limited: bool) -> str | None:
    names = batch_norm.in_use(model)
    if names and (is_limited or len(loader.split(loader.batch_size)[0]) > 1):
        return (
            f"{names[0] or 'The model'} is a BatchNorm, and each rank's samples are split, {COUPLED}. "
            "For the whole batch's statistics, set accumulation.micro_batch and accumulation.steps to auto."
        )
    return None


def _unseeded(loader: BatchLoader) -> str | None:
    draws = list(zip(*loader.draw(0, 2), strict=True))
    with contextlib.suppress(Exception):  # A task that cannot bear the trial may still train.
        return unseeded(loader.task, loader.samples, draws)
    return None


def _half(task: Task) -> str | None:
    if takes(task, "score", 1) and not hasattr(task, "predict"):
        return "The task has score(outputs) and no predict(model, batch), so that is never called."
    return None


def before_training(model: nn.Module, loader: BatchLoader, world: World, limits_tokens: bool) -> None:
    """Warns of BatchNorm in a split batch, of randomness beyond the seeds, and of a `score` that nothing feeds."""
    findings = [_batch_norm(model, loader, limits_tokens)]
    if not is_shipped(loader.task):
        findings += [_unseeded(loader) if world.rank == 0 else None, _half(loader.task)]
    _warn(world, findings)


def of_teachers(root: Root, used: Collection[str], world: World) -> None:
    """Warns of a loaded model that got no gradient in an update, and has its dropout on."""
    if is_shipped(root.task):
        return
    trained = {id(p) for name, p in root.model.named_parameters() if name in used}
    idle = (
        name
        for name, part in root.model.named_modules()
        if hasattr(part, "from_pretrained") and part.training and dropout.has_rates(part)
        if trained.isdisjoint(map(id, part.parameters())) and any(p.requires_grad for p in part.parameters())
    )
    name = next(idle, None)
    advice = "If it is a teacher, freeze it or call its eval() in model()."
    _warn(world, [name and f"{name} gets no gradient, and runs in training mode, with dropout. {advice}"])


def peft_faults(model: nn.Module, world: World) -> dict[str, str]:
    """The layers that `peft` would get wrong, with a warning of the first. The model must have made an update."""
    faults = {name: why for own in world.gather(peft_limits.faults(model)) for name, why in own.items()}
    if faults:
        log.warning("This run will have only a merged export. %s", peft_limits.explain(faults))
    return faults


def _looks_like_a_mean(method: str, harm: str = "") -> str:
    return (
        f"The task's `{method}` looks like a mean, and gacc divides it by `count` again. Its value and gradients "
        f'are then too small{harm}. Return the sum, as with reduction="sum".'
    )


def _watched_batch_loss(batch_loss: Callable[..., Tensor], findings: list[str], columns: dict[str, Tensor]) -> Tensor:
    rows, loss = {len(column) for column in columns.values()}, batch_loss(columns)
    if is_mean(loss, rows - {1, 2}):  # Half the sum of two directions is no mean of two rows.
        findings.append(_looks_like_a_mean("batch_loss"))
    return loss


@contextlib.contextmanager
def watching_the_loss(root: Root, world: World) -> Iterator[None]:
    """Warns if the first loss of several terms, in the attempt that it encloses, is a mean."""
    if is_shipped(root.task):
        yield
        return
    findings: list[str] = []
    if has_batch_loss(root.task):
        with patched(root, "batch_loss", functools.partial(_watched_batch_loss, root.batch_loss, findings)):
            yield
        _warn(world, findings)
        return

    def look(_: object, inputs: tuple[Any, ...], loss: Any) -> None:
        batch = inputs[0 if root.stage is None else 1]
        if not isinstance(loss, Tensor) or loss.numel() != 1 or (terms := int(root.task.count(batch))) < 2:
            return
        hook.remove()
        rows = {len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.dim()}
        if is_mean(loss, {terms, *rows} - {1}):
            findings.append(_looks_like_a_mean("loss", f", {COUPLED}"))

    hook = (root if root.stage is None else root.stage).register_forward_hook(look)
    with hook:
        yield
    _warn(world, findings)


@torch.no_grad()
def compare_metrics(loader: BatchLoader, runner: Runner, world: World) -> None:
    """Warns of a metric that is no sum, by scoring samples once and twice over. The model must be in eval mode."""
    if is_shipped(loader.task):
        return
    indices, seeds = loader.draw(0, max(loader.split(loader.batch_size)[0][0] // 2, 1))

    def scores(times: int) -> dict[str, float]:
        batch = loader.task.collate(fetch(loader.samples, indices * times, seeds * times), seeds * times)
        return {name: total.item() for name, total in runner.evaluate(MicroBatch(batch)).items()}

    once, twice = scores(1), scores(2)
    _warn(
        world,
        (
            f"The task's metric {name} is the same for samples and for each of them twice, so it is no sum, and "
            "gacc divides it by `count` all the same. Return its sum over the batch."
            for name, value in once.items()
            if name != "eval_loss" and abs(twice.get(name, 0) - value) < 0.01 * abs(value)
        ),
    )
