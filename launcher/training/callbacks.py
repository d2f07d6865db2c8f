"""Calling the users' hooks on every rank, and agreeing on what they ask for."""

import contextlib
from collections.abc import Callable, Iterable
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


class RunHandle:
    """The `run` that a hook gets."""

    def __init__(self, job: Job) -> None:
        self._job, self._asked, self._key = job, Asked(), ""
        self._taken: Iterable[str] = ()
        self._lent: contextlib.ExitStack | None = None
        self._loans: Loans | None = getattr(job.state.engine, "loans", None)
        self.rank, self.ranks, self.steps = job.world.rank, job.world.size, job.steps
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
        if self._lent is None:
            self._lent = contextlib.ExitStack()
            self._lent.enter_context(modes.restoring(self._job.root))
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
        for name, value in numbers.items():
            if name in self._taken:
                raise InputError(f"{self._key} logs {name}, which the row has already. Give it another name.")
            self._asked.numbers[name] = as_number(value, f"The {name} that {self._key} logs")

    def save(self) -> None:
        """Asks for a checkpoint of this step."""
        self._asked.save = True

    def stop(self, reason: str = "it asked to stop") -> None:
        """Ends the run at this step, for good."""
        self._asked.stop = self._asked.stop or (self._key, str(reason))


class Callbacks:
    def __init__(self, job: Job) -> None:
        self._job, self.run = job, RunHandle(job)
        named = job.state.callbacks.items()
        self._hooks = {hook: [(name, each) for name, each in named if has_method(each, hook)] for hook in HOOKS}

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def call(self, hook: str, row: Row) -> Asked:
        """Calls a hook of every callback, and returns what any rank asked for. Of two, the lower rank counts."""
        if not self._hooks[hook]:
            return Asked()
        job, loans = self._job, self.run._loans
        with contextlib.ExitStack() as stack:
            if loans is not None:
                stack.enter_context(loans.lending())
            if job.root.statistics is not None:
                stack.enter_context(job.root.statistics.off())
            own = self._run_hooks(hook, row)
            asked = job.world.gather(own) if loans is None else loans.finish(own)
        job.changes.absorb()
        return Asked(
            {name: value for own in reversed(asked) for name, value in own.numbers.items()},
            any(own.save for own in asked),
            next((own.stop for own in asked if own.stop), None),
        )

    def _run_hooks(self, hook: str, row: Row) -> Asked:
        job, run = self._job, self.run
        run._asked, run._taken = Asked(), row
        seed_generators(order.seed_of(job.config.seed, run.step, list(HOOKS).index(hook), 0), job.world.device)
        for place, (name, callback) in enumerate(self._hooks[hook]):
            if place and run._loans is not None:  # This hook may wait for a rank that needs a weight in the last one.
                run._loans.meet(None)
            run._key = f"callbacks.{name}"
            try:
                getattr(callback, hook)(*(run, row | run._asked.numbers)[: len(HOOKS[hook])])
            except GaccError:
                raise
            except (Exception, SystemExit) as error:
                where = f"{run._key}.{hook} failed on rank {run.rank}, at step {run.step}"
                raise CallbackFailed(Failure(1, f"{where}:\n{users_frames(error)}", restartable=True)) from error
            if run._lent is not None:  # An eval() in the hook must not last into training.
                run._lent.close()
                run._lent = None
        return run._asked
