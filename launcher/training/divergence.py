"""Deciding that a run has diverged, and saying where."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gacc.launcher.assembly.job import Job
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.strategies.scaler import Scaler
from gacc.launcher.task import NO_GRADIENT
from gacc.launcher.training.step import Attempt

log = logging.getLogger(__name__)

MAX_EMPTY = 100
MAX_SHRINKING_SKIPS = 200
"""Skips in a row after which even a scaler that says it can still shrink is given up on."""


def is_fatal(attempt: Attempt, progress: Progress, scaler: Scaler, max_skips: int) -> bool:
    """Whether the run has diverged. It keeps the counts in `progress` of attempts in a row that applied nothing."""
    if attempt.applied and not attempt.totals.used:
        raise InputError(NO_GRADIENT)
    if attempt.applied:
        progress.skips = progress.hopeless = progress.empty = 0
        return False
    if not attempt.totals.terms:
        log.warning("This update has no loss terms on any rank, so nothing changes.")
        progress.empty += 1
        if progress.empty >= MAX_EMPTY:
            raise InputError(f"The task's count was 0 for {progress.empty} updates in a row. Check its labels.")
        return False
    scale = attempt.loss_scale
    shrinks = scaler.can_shrink(scale) if hasattr(scaler, "can_shrink") else scaler.scale < scale
    progress.skips += 1
    progress.hopeless += not shrinks or not math.isfinite(attempt.totals.loss)
    return progress.hopeless >= max_skips and (not shrinks or progress.skips >= MAX_SHRINKING_SKIPS)


@torch.no_grad()
def _is_bad(value: object) -> bool:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return any(not (x.coalesce().values() if x.is_sparse else x).isfinite().all() for x in tensors)


class _Watcher:
    """Notes the first non-finite output and gradient while micro-batches run again."""

    def __init__(self, model: nn.Module) -> None:
        self.found: dict[str, str] = {}
        self._hooks: list[Any] = []
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.append(module.register_forward_hook(functools.partial(self._after, name), prepend=True))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self._hooks.append(parameter.register_hook(functools.partial(self._gradient, name)))

    def _after(self, name: str, module: nn.Module, inputs: object, output: object) -> None:
        if "forward" not in self.found and _is_bad(output):
            self.found["forward"] = f"the {'input' if _is_bad(inputs) else 'output'} of {name or 'the model'}"

    def _gradient(self, name: str, grad: Tensor | None) -> None:
        if "backward" not in self.found and _is_bad(grad):
            self.found["backward"] = f"the gradient of {name}"

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _replay(job: Job, micro_batches: Sequence[MicroBatch], attempt: Attempt) -> list[dict[str, str]]:
    """What turned non-finite in each of this rank's micro-batches. Every rank must take part."""
    weight = torch.full((), attempt.loss_scale / attempt.totals.terms, device=job.world.device)
    watcher = _Watcher(job.root.model)
    findings = []
    with torch.compiler.set_stance("force_eager"):
        for micro_batch in micro_batches:
            job.runner.train([micro_batch], lambda: weight)
            job.state.engine.finish()
            findings.append(watcher.found)
            watcher.found = {}
    watcher.close()
    return findings


def explain(job: Job, micro_batches: Sequence[MicroBatch], attempt: Attempt) -> GaccError:
    """Runs the failed attempt again with every tensor watched. The generators must be as they were."""
    side = "backward" if math.isfinite(attempt.totals.loss) else "forward"
    findings = _replay(job, micro_batches, attempt)
    upstream = job.state.mesh.group("pipeline").rank * (1 if side == "forward" else -1)
    own = []
    for index, (micro_batch, found) in enumerate(zip(micro_batches, findings, strict=True)):
        bad_loss = index in attempt.losses and _is_bad(attempt.losses[index])
        tensor = found.get(side, "the loss itself" if bad_loss else None)
        if tensor and not micro_batch.filler:
            more = ", ..." if len(micro_batch.indices) > 16 else ""
            samples = ", ".join(map(str, micro_batch.indices[:16])) + more
            own.append(((upstream, not bad_loss), f"{tensor}, on rank {job.world.rank}, with samples {samples}"))
    places = [place for part in job.world.gather(own[:1] if side == "backward" else own) for place in part]
    overflowed = next((name for name, square in attempt.totals.squares.items() if not math.isfinite(square)), None)
    summed = f"the gradient of {overflowed}, once summed over micro-batches and ranks"
    place = min(places, key=lambda place: place[0])[1] if places else summed
    cause = {
        "forward": "The forward pass is at fault: the loss is not finite, and no loss scale can mend that.",
        "backward": "The backward pass is at fault: the loss is finite, but a gradient is not.",
    }[side]
    return GaccError(
        f"The run diverged: {job.state.progress.skips} updates in a row were skipped, the last at loss scale "
        f"{attempt.loss_scale:g}. {cause} The first non-finite tensor is {place}. "
        "Check those samples, or try a lower optimizer.lr, a smaller scaler.scale or a wider precision."
    )
