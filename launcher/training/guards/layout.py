"""A trial of whether smaller micro-batches, or recomputed blocks, leave a task's result as it is.

It takes a few forwards in training mode, on one sample or two. All ranks run them and come to one verdict.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gacc.launcher.assembly.coupling import why_split_matters
from gacc.launcher.assembly.job import Job
from gacc.launcher.cluster import setback
from gacc.launcher.cluster.setback import Effect
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.engine.watch import fingerprint
from gacc.launcher.errors import BadSample, GaccError
from gacc.launcher.model import blocks, dropout
from gacc.launcher.task import forward_name
from gacc.launcher.training.guards import trial
from gacc.launcher.training.guards.parameters import outside_the_model
from gacc.launcher.training.guards.randomness import unseeded
from gacc.launcher.training.guards.trial import Sample
from gacc.ops.torch_private import tree_leaves

_CANDIDATES = 8
_SEEDS = 32
"""The forwards that are compared if the task draws random numbers. A draw may matter only now and then."""
_REPEATED = 1e-6
"""The most that a forward differs from itself, unless a GPU sums in another order."""


class ChangesTheResult(GaccError):
    """The message says why these effects of a layout would change the task's result."""

    def __init__(self, why: str, effects: Collection[Effect]) -> None:
        super().__init__(why)
        self.effects = effects


def try_layout(job: Job, effects: Collection[Effect]) -> None:
    """Raises `ChangesTheResult` if one of `effects` would. The ranks may then have changed, and must not train."""

    def refuse(why: str | None, *refused: Effect) -> None:
        for found in job.world.gather(why):
            if found is not None:
                raise ChangesTheResult(found, refused)

    if "split" in effects:
        refuse(why_split_matters(job.root), "split")
    job.changes.synchronize()  # What a callback has changed so far is not the trial's doing.
    before = _fingerprints(job)
    forwards = _Forwards(job)
    if "recomputing" in effects:
        refuse(forwards.why_recomputing_matters(), "recomputing")
    if "split" in effects:
        refuse(forwards.why_count_matters(), "split")
    if job.changes.synchronize():
        refuse("a forward changes the weights", *effects)
    changed = _first_changed(before, _fingerprints(job))
    refuse(None if changed is None else f"a forward changes {changed}", *effects)
    if "split" in effects:  # It comes last, since two samples may not fit where one does.
        with setback.during("trying two samples"):
            refuse(forwards.why_company_matters(), "split")


class _Forwards:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._rounding = 1e-4 if job.root.dtype == torch.float32 else 1e-2
        self._noise = _REPEATED if job.world.device.type == "cpu" else self._rounding
        with trial.running(job):
            self._first, self._second = _two_samples(job)

    def why_count_matters(self) -> str | None:
        """Whether the number of forwards matters: each draws numbers that are not keyed, or changes some state."""
        job = self._job
        seed_generators(0, job.world.device)
        undrawn = _next_draws(job)
        with trial.running(job, training=True):
            before = _fingerprints(job)
            first = self._value([self._first])
            draws = any(job.world.gather(_next_draws(job) != undrawn))
            others = [self._value([self._first], seed) for seed in range(1, _SEEDS if draws else 2)]
            changed = _first_changed(before, _fingerprints(job))
            samples = [sample for sample, _ in (self._first, self._second)]
            is_unseeded = unseeded(job.root.task, samples, [(0, self._first[1])]) is not None
        if why := why_split_matters(job.root):
            return why
        if is_unseeded:
            return "`collate` draws random numbers beyond its `seeds`"
        if any(_differ(first, other, _REPEATED if draws else self._noise) for other in others):
            return "the loss of one sample differs from one forward to the next"
        return None if changed is None else f"each forward changes {changed}"

    def why_company_matters(self) -> str | None:
        """Whether a sample's loss depends on the others in its micro-batch."""
        with trial.running(self._job, training=True):
            apart = [self._value([self._first]), self._value([self._second])]
            together = self._value([self._first, self._second])
        if abs(together - sum(apart)) > self._rounding * sum(map(abs, apart)):
            return "the loss of two samples is not the sum of their own"
        return None

    def why_recomputing_matters(self) -> str | None:
        """Whether it shows when each block runs twice."""
        job = self._job
        loader = job.state.train
        is_alone = loader.split(loader.batch_size)[0][0] == 1 or job.config.accumulation.micro_tokens
        samples = [self._first] if is_alone else [self._first, self._second]  # BatchNorm may need two.
        with trial.running(job, training=True):
            once = self._value(samples)
            after_once = _fingerprints(job)
        with trial.running(job, training=True), _running_twice(job):
            twice = self._value(samples)
            changed = _first_changed(after_once, _fingerprints(job))
        if _differ(once, twice, self._noise):
            return "the loss changes when a block runs twice"
        return None if changed is None else f"each run of a block changes {changed}"

    def _value(self, samples: Sequence[Sample], seed: int = 0) -> float:
        """The samples' loss, or for `encode` the sum of the squares of their rows. Either adds up over samples."""
        job = self._job
        task = job.root.task
        micro_batch = MicroBatch(trial.collate(task, samples), seeds=tuple(each for _, each in samples))
        method = forward_name(task) if job.root.stage is None else "loss"
        seed_generators(seed, job.world.device)
        result = job.runner.call(micro_batch, method)
        if isinstance(result, Tensor) and result.dim() == 0:
            value = result.item()
        else:
            rows = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
            value = sum(leaf.float().square().sum().item() for leaf in rows)
        return float(job.world.gather(value)[-1])  # The last rank runs the end of the model.


def _two_samples(job: Job) -> list[Sample]:
    """Two of the next update's samples, with loss terms if there are such."""
    loader = job.state.train
    try:
        samples = trial.samples(loader, min(max(loader.batch_size, 2), _CANDIDATES), job.state.progress.position)
    except BadSample:  # Such as the end of a stream. The update reports it, if there is one to make.
        samples = trial.samples(loader, 1) * 2
    with_terms = [sample for sample in samples if loader.task.count(trial.collate(loader.task, [sample]))]
    return (with_terms * 2 or samples)[:2]


def _next_draws(job: Job) -> list[float]:
    """A number from each global generator. They tell whether any has been drawn from since it was seeded."""
    on_device = torch.rand((), device=job.world.device)
    return [random.random(), np.random.random(), torch.rand(()).item(), on_device.item()]


@contextlib.contextmanager
def _running_twice(job: Job) -> Iterator[None]:
    """Runs each block a second time meanwhile, under the protection that recomputing gives it."""
    device = job.world.device

    def twice(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), blocks.undisturbed(block):
            dropout.repeatable(forward)(*args, **kwargs)
        return forward(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for block in job.blocks or [job.root.model]:
            if not isinstance(block, torch.jit.ScriptModule):
                stack.callback(setattr, block, "forward", block.forward)
                block.forward = functools.partial(twice, block, block.forward)
        yield


def _fingerprints(job: Job) -> dict[str, float]:
    """Those of the tensors that the engine does not watch: buffers, and the task's weights outside the model."""
    job.state.engine.wait()
    named = [*job.root.model.named_buffers(), *outside_the_model(job.root.task, job.root.model)]
    found = {}
    for name, tensor in named:
        is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
        if is_dense and tensor.is_floating_point():
            found[f"{name} {list(tensor.shape)}"] = fingerprint(tensor.detach()).item()  # A cache may grow.
    return found


def _first_changed(before: dict[str, float], after: dict[str, float]) -> str | None:
    return next((name for name in before if name in after and _differ(before[name], after[name], _REPEATED)), None)


def _differ(one: float, other: float, tolerance: float) -> bool:
    """A value that is not finite shows no difference."""
    return abs(one - other) > tolerance * abs(one)
