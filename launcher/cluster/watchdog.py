"""A thread in each rank that ends the job when it stands still.

A rank that has made no progress for `launch.timeout_s` calls the roll through the job's store. Every rank that can
answers with what it is doing, and each comes to the same verdict. A healthy job only polls one key.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store

from gacc.launcher.cluster import stall
from gacc.launcher.cluster.failure import Failure, RankFailed
from gacc.launcher.distributed.world import World
from gacc.ops.torch_private import count_collectives

_TICK_S = 0.25
_ANSWER_S = 2.0
_LOST_PEER = ("gloo/transport", "Connection closed by peer", "Connection reset by peer", "NCCL communicator was abort")

_beats = 0
_is_clock_running = False


def start_clock(world: World) -> None:
    """Ends start-up, which may take any time. Every rank calls it, and waits for the slowest."""
    global _is_clock_running
    world.gather(None)
    _is_clock_running = True


@contextlib.contextmanager
def clock(is_running: bool) -> Iterator[None]:
    """Runs or stops the clock meanwhile, for steady work inside start-up, or for loading inside a run."""
    global _is_clock_running
    before = _is_clock_running
    _is_clock_running = is_running
    try:
        yield
    finally:
        _is_clock_running = before


def beat() -> None:
    """Marks progress."""
    global _beats
    _beats += 1


@contextlib.contextmanager
def watched(world: World, limit_s: float, end: Callable[[Failure], None]) -> Iterator[None]:
    """Runs the watchdog meanwhile. On a stall its thread calls `end`, which must bring the process down."""
    global _is_clock_running
    _is_clock_running = False
    watchdog = _Watchdog(world, limit_s, end)
    watchdog.start()
    try:
        yield
    except RuntimeError as error:
        if world.size > 1 and (isinstance(error, dist.DistError) or any(text in str(error) for text in _LOST_PEER)):
            watchdog.suspects.set()  # The error is only the echo of another rank's end: find out whose.
            watchdog.join(_ANSWER_S + 4 * _TICK_S)
            if "Timed out waiting" in str(error):
                message = f"rank {world.rank} gave up waiting for a slower rank. Raise launch.timeout_s={limit_s:g}."
                raise RankFailed(Failure(1, message, restartable=True)) from error
        raise
    finally:
        watchdog.done.set()
        watchdog.join(2 * _ANSWER_S)


class _Watchdog(threading.Thread):
    def __init__(self, world: World, limit_s: float, end: Callable[[Failure], None]) -> None:
        super().__init__(name="gacc-watchdog", daemon=True)
        self.done = threading.Event()
        self.suspects = threading.Event()
        self._world = world
        self._limit_s = limit_s
        self._end = end
        store: Store = HashStore()
        if world.size > 1:
            assert dist.group.WORLD is not None
            store = dist.group.WORLD.get_group_store().clone()  # The main thread may block in the first connection.
        self._store = PrefixStore(f"watchdog/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)

    def run(self) -> None:
        try:
            verdict = self._watch()
        except dist.DistError:
            verdict = "rank 0 or its machine is gone: the job's store there no longer answers."
        if verdict is not None and not self.done.is_set():
            self._end(Failure(1, verdict, restartable=True))

    def _watch(self) -> str | None:
        roll_call = 0
        idle_s = 0.0
        call_at = self._limit_s
        last_progress = (0, 0)
        while not self.done.wait(_TICK_S):
            collectives = count_collectives() if self._world.size > 1 else 0
            progress = (_beats, collectives)
            if progress != last_progress or not _is_clock_running or stall.is_excused():
                idle_s = 0.0
                call_at = self._limit_s
                last_progress = progress
            else:
                idle_s += _TICK_S  # Not the clock, which also runs while the whole job is suspended.
            if idle_s >= call_at or self.suspects.is_set():
                self._store.set(f"{roll_call}", "")
                self.suspects.clear()
                call_at = idle_s + max(_ANSWER_S, self._limit_s / 10)
            if self._store.check([f"{roll_call}"]):
                reports = self._answer(roll_call, stall.report(idle_s, collectives))
                if verdict := stall.blame(reports, self._world.size, self._limit_s):
                    return verdict
                roll_call += 1
        return None

    def _answer(self, roll_call: int, own: stall.Report) -> dict[int, stall.Report]:
        self._store.set(f"{roll_call}/{self._world.rank}", json.dumps(asdict(own)))
        keys = {rank: f"{roll_call}/{rank}" for rank in range(self._world.size)}
        deadline = time.monotonic() + _ANSWER_S
        while not self._store.check(list(keys.values())):
            if time.monotonic() > deadline or self.done.wait(_TICK_S / 4):
                keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        answers = self._store.multi_get(list(keys.values()))
        return {rank: stall.Report(**json.loads(answer)) for rank, answer in zip(keys, answers, strict=True)}
