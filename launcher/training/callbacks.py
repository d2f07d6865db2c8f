"""Calling the users' hooks on every rank, and agreeing on what they ask for."""

import contextlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from gacc.launcher.assembly.callbacks import HOOKS
from gacc.launcher.assembly.job import Job
from gacc.launcher.cluster.failure import Failure, RankFailed, users_frames
from gacc.launcher.cluster.stop import StopReason
from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.engine.loans import Loans
from gacc.launcher.engine.optional import LendsWeights, has_part
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.model import modes
from gacc.launcher.report.records import Row
from gacc.launcher.task import as_number, has_method

T = TypeVar("T")


class CallbackFailed(RankFailed):
    """A hook raised. The message has the user's own frames."""


@dataclass
class Asked:
    """What the hooks of one round asked for."""

    numbers: dict[str, float] = field(default_factory=dict)
    save: bool = False
    stop: tuple[str, str] | None = None
    """The key of the callback, and its reason."""


@dataclass
class _RunningHook:
    """What `Callbacks` and the `run` share about the hook that is running."""

    key: str = ""
    """The config key of its callback."""
    fields: Container[str] = ()
    """The fields that its row has already."""
    asked: Asked = field(default_factory=Asked)
    cleanup: contextlib.ExitStack | None = None
    """Restores the modules' modes, if the hook has taken the model."""


def _loans_of(job: Job) -> Loans | None:
    engine = job.state.engine
    return engine.loans if has_part(engine, LendsWeights) else None


class RunHandle:
    """The `run` that a hook gets."""

    def __init__(self, job: Job, hook: _RunningHook) -> None:
        self._job = job
        self._hook = hook
        self._loans = _loans_of(job)
        self.rank = job.world.rank
        self.ranks = job.world.size
        self.steps = job.steps
        self.folder = Path(job.config.run.dir or ".")
        self.stop_reason: StopReason | None = None
        """Why the run stopped, in `on_end`."""

    @property
    def step(self) -> int:
        """The updates applied so far."""
        return self._job.state.progress.step

    @property
    def model(self) -> nn.Module:
        """The task's model, with its current weights. At stage 3, those that a hook uses stay whole until it ends."""
        self._job.state.engine.wait()
        if self._hook.cleanup is None:
            self._hook.cleanup = contextlib.ExitStack()
            self._hook.cleanup.enter_context(modes.restoring(self._job.root))
        return self._job.root.model

    def call(self, function: Callable[[nn.Module], T]) -> T:
        """Returns `function(model)`, in eval mode with no gradients, and with weights gathered as it needs them.

        At stage 3 every rank must call it, and use the same weights in the same order.
        """
        self._job.state.engine.wait()
        if self._loans is not None:
            self._loans.meet(None)
        with torch.no_grad(), modes.evaluating(self._job.root):
            result: T = self._job.root({}, function)
        return result

    def log(self, **numbers: Any) -> None:
        """Adds numbers to the hook's row."""
        hook = self._hook
        for name, value in numbers.items():
            if name in hook.fields:
                raise InputError(f"{hook.key} logs {name}, which the row has already. Give it another name.")
            hook.asked.numbers[name] = as_number(value, f"The {name} that {hook.key} logs")

    def save(self) -> None:
        """Asks for a checkpoint of this step."""
        self._hook.asked.save = True

    def stop(self, reason: str = "it asked to stop") -> None:
        """Ends the run at this step, for good."""
        if self._hook.asked.stop is None:
            self._hook.asked.stop = (self._hook.key, str(reason))


class Callbacks:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._loans = _loans_of(job)
        self._running = _RunningHook()
        self.run = RunHandle(job, self._running)
        self._callbacks_with: dict[str, dict[str, Any]] = {}
        """For each hook, the callbacks that have it, by name."""
        for hook in HOOKS:
            self._callbacks_with[hook] = {
                name: callback for name, callback in job.state.callbacks.items() if has_method(callback, hook)
            }

    def has(self, hook: str) -> bool:
        return bool(self._callbacks_with[hook])

    def call(self, hook: str, row: Row) -> Asked:
        """Calls a hook of every callback, and returns what any rank asked for."""
        if not self.has(hook):
            return Asked()
        job = self._job
        with contextlib.ExitStack() as stack:
            if self._loans is not None:
                stack.enter_context(self._loans.lending())
            if job.root.statistics is not None:
                stack.enter_context(job.root.statistics.off())
            own = self._run_hooks(hook, row)
            by_rank = job.world.gather(own) if self._loans is None else self._loans.finish(own)
        job.changes.absorb()
        return _merged(by_rank)

    def _run_hooks(self, hook: str, row: Row) -> Asked:
        job = self._job
        running = self._running
        running.asked = Asked()
        running.fields = row
        hook_number = list(HOOKS).index(hook)
        seed_generators(order.seed_of(job.config.seed, self.run.step, hook_number, 0), job.world.device)
        for place, (name, callback) in enumerate(self._callbacks_with[hook].items()):
            if place > 0 and self._loans is not None:  # This hook may wait for a rank that needs a weight in the last.
                self._loans.meet(None)
            running.key = f"callbacks.{name}"
            self._run_hook(callback, hook, row | running.asked.numbers)
            if running.cleanup is not None:  # An eval() in the hook must not last into training.
                running.cleanup.close()
                running.cleanup = None
        return running.asked

    def _run_hook(self, callback: object, hook: str, row: Row) -> None:
        arguments = (self.run, row) if "row" in HOOKS[hook] else (self.run,)
        try:
            getattr(callback, hook)(*arguments)
        except GaccError:
            raise
        except (Exception, SystemExit) as error:
            where = f"{self._running.key}.{hook} failed on rank {self.run.rank}, at step {self.run.step}"
            raise CallbackFailed(Failure(1, f"{where}:\n{users_frames(error)}", restartable=True)) from error


def _merged(by_rank: Sequence[Asked]) -> Asked:
    """All that any rank asked for. Where two differ, the lower rank counts."""
    merged = Asked()
    for asked in reversed(by_rank):
        merged.numbers |= asked.numbers
        merged.save |= asked.save
        if asked.stop is not None:
            merged.stop = asked.stop
    return merged
