"""The tasks of an `srun` as the launchers of one job."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from torch.distributed import TCPStore

from gacc.launcher.cluster import folder, rendezvous, signals
from gacc.launcher.cluster.failure import Failure, RankFailed, announce
from gacc.launcher.cluster.join import torch_timeout
from gacc.launcher.cluster.launchers import Launchers
from gacc.launcher.cluster.placement import Address, Placement
from gacc.launcher.cluster.slurm import Step
from gacc.launcher.errors import GaccError

T = TypeVar("T")

_START_S = 60
"""Added to the time-out for tasks to arrive, since importing torch from a cold file system is slow."""
_REGROUP_S = 15
_LOST = Failure(1, "rank 0 or its machine is gone: srun's first task no longer answers.")


@contextlib.contextmanager
def tasks(step: Step, run_dir: str | None, timeout_s: float) -> Iterator["SrunLaunchers"]:
    """Connects the tasks of a step. The first prints a failure that all share, and none leaves before it has."""
    wait = torch_timeout(timeout_s + _START_S)
    top = folder.top(run_dir)
    address = top / f".meet-{step.name}"
    with folder.Claim(str(top)) as claim:
        if step.task == 0:
            claim.make()
            store = rendezvous.open_store(step, address, wait)
        else:
            store = rendezvous.connect(address, wait)
        launchers = SrunLaunchers(step, store, wait)
        try:
            try:
                launchers.gather(lambda: None)
            finally:
                if launchers.is_first:
                    address.unlink(missing_ok=True)
            yield launchers
        except GaccError as error:
            if launchers.is_first:
                announce(Failure.of(error))
            if launchers.leave() or launchers.is_first:
                raise RankFailed(Failure(error.status, "")) from None
            raise
        launchers.leave()


class SrunLaunchers(Launchers):
    is_alone = False

    def __init__(self, step: Step, store: TCPStore, wait: timedelta) -> None:
        self.is_first = step.task == 0
        self._step = step
        self._store = store
        self._wait_s = wait.total_seconds()
        self._round = 0
        self._attempt = 0

    def gather(self, work: Callable[[], T], wait_s: float | None = None) -> list[T]:
        own: dict[str, object]
        try:
            own = {"result": work(), "failure": None}
        except Exception as error:
            own = {"failure": asdict(Failure.of(error))}
        self._round += 1
        keys = [f"gather/{self._round}/{task}" for task in range(self._step.tasks)]
        try:
            self._store.set(keys[self._step.task], json.dumps(own))
            if not self._await(keys, wait_s or self._wait_s):
                absent = [str(task) for task, key in enumerate(keys) if not self._store.check([key])]
                raise GaccError(f"srun's task {', '.join(absent)} did not join the others in time.")
            answers = [json.loads(answer) for answer in self._store.multi_get(keys)]
        except dist.DistError:
            raise RankFailed(_LOST) from None
        for answer in answers:
            if answer["failure"]:
                raise RankFailed(Failure.from_dict(answer["failure"]))
        return [answer["result"] for answer in answers]

    def place(self, count: Callable[[], int]) -> list[Placement]:
        """Numbers the ranks so that a node's are neighbours, however srun dealt its tasks out."""
        step = self._step
        nodes, counts = zip(*self.gather(lambda: (step.node, count())), strict=True)
        # The first task's node comes first, so that its ranks start at 0.
        order = sorted(range(step.tasks), key=lambda task: (nodes[task] != nodes[0], nodes[task], task))
        task_of_rank: list[int] = []
        for task in order:
            task_of_rank += [task] * counts[task]
        on_this_node = [rank for rank, task in enumerate(task_of_rank) if nodes[task] == step.node]
        own = [rank for rank in on_this_node if task_of_rank[rank] == step.task]
        cores = os.environ.get("SLURM_CPUS_PER_TASK", "")
        if cores.isdecimal():
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, int(cores) // len(own))))
        return [Placement(rank, len(task_of_rank), on_this_node.index(rank), len(on_this_node)) for rank in own]

    def for_attempt(self, placement: Placement) -> Placement:
        return replace(placement, store=Address(self._store.host, self._store.port, f"attempt/{self._attempt}"))

    def failure_elsewhere(self) -> Failure | None:
        key = f"failure/{self._attempt}"
        try:
            return Failure.from_dict(json.loads(self._store.get(key))) if self._store.check([key]) else None
        except dist.DistError:
            return _LOST

    def first_failure(self, failure: Failure) -> Failure:
        """Posts this task's failure, and returns the first that any task posted."""
        with contextlib.suppress(dist.DistError):
            first = self._store.compare_set(f"failure/{self._attempt}", "", json.dumps(asdict(failure)))
            return Failure.from_dict(json.loads(first))
        return failure

    def next_attempt(self) -> None:
        self._attempt += 1

    def restart(self) -> bool:
        self.next_attempt()
        try:
            return not any(self.gather(signals.stop_requested, _REGROUP_S))
        except GaccError:
            return False

    def leave(self) -> bool:
        """Leaves the job. The first task has the store and goes last. Returns whether that was still there."""
        try:
            if self.is_first:
                self._store.set("left/0", "")
                return self._await([f"left/{task}" for task in range(self._step.tasks)], _REGROUP_S / 3)
            was_there = self._await(["left/0"], self._wait_s)
        except dist.DistError:
            return False
        with contextlib.suppress(dist.DistError):
            self._store.set(f"left/{self._step.task}", "")
        return was_there

    def _await(self, keys: list[str], wait_s: float) -> bool:
        """Polls for keys. The store's own `wait` would put off signals, and log a stack trace at its time-out."""
        deadline = time.monotonic() + wait_s
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True
