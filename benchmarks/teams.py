"""Trainers in their own processes, timed in turns so that a noisy minute hurts them all alike."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from gacc.launcher.cluster.join import join
from gacc.launcher.cluster.placement import Placement
from gacc.launcher.config.load import from_dict
from gacc.launcher.distributed.world import World
from gacc.launcher.report import throughput

Step = Callable[[], float]
"""Runs one update and returns its loss over all ranks."""
Trainer = Callable[[World], Step]
COMPILED = {"compiled": {"compiled": True}}
"""The choice of `torch.compile`, for a trainer with that field."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["gacc.launcher.training.run", "transformers.models.bert.modeling_bert"])


@dataclass
class Figures:
    turns: list[float] = field(default_factory=list)
    """Seconds for an update, in each turn."""
    losses: list[float] = field(default_factory=list)
    sent: float = 0
    """Bytes that all the ranks together sent for an update."""
    peak: int = 0
    """The most bytes that any rank has held: resident on a CPU, of tensors on a GPU."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    def timing(self) -> str:
        return f"{self.seconds * 1e3:.0f} ({min(self.turns) * 1e3:.0f} to {max(self.turns) * 1e3:.0f})"

    def speed_over(self, other: "Figures") -> str:
        """The median and range of the ratios, turn by turn."""
        ratios = [theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True)]
        return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _counter(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def _take_turns(pipe: Connection, step: Step, world: World) -> None:
    while steps := pipe.recv():
        world.gather(None)
        # gloo sends with writev, so the kernel's count of bytes written is the traffic.
        started, written = time.perf_counter(), _counter("io", "wchar")
        losses = [step() for _ in range(steps)]
        getattr(step, "synchronize", lambda: None)()
        world.gather(None)
        seconds, sent = time.perf_counter() - started, _counter("io", "wchar") - written
        on_gpu = world.device.type == "cuda"
        peak = throughput.peak_memory(world.device) if on_gpu else _counter("status", "VmHWM") * 1024
        pipe.send((seconds / steps, losses, sent / steps, peak))


def _serve(pipe: Connection, trainer: Trainer, placement: Placement, device: str, threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    try:
        world = join(placement, from_dict({"task": {"_target_": "unused.Task"}, "device": device}))
        step = trainer(world)
        if hasattr(step, "loop"):
            # A trainer that owns its loop gets the main thread: glibc keeps no large block for any other.
            threading.Thread(target=_take_turns, args=(pipe, step, world), daemon=True).start()
            step.loop()
        else:
            _take_turns(pipe, step, world)
    except Exception:
        pipe.send(traceback.format_exc())


class _Team:
    def __init__(self, stack: contextlib.ExitStack, trainer: Trainer, ranks: int, device: str, threads: int) -> None:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        self._pipes = []
        for rank in range(ranks):
            ours, theirs = _context.Pipe()
            arguments = (theirs, trainer, Placement(rank, ranks, rank, ranks, store), device, threads)
            # Importing `transformers` may start CUDA, which does not survive a fork.
            context = multiprocessing.get_context("spawn") if device == "cuda" else _context
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            stack.callback(process.kill)
            self._pipes.append(ours)
        self.figures = Figures()

    def run(self, steps: int) -> float:
        for pipe in self._pipes:
            pipe.send(steps)
        replies, waiting = [], list(self._pipes)
        while waiting:
            for pipe in multiprocessing.connection.wait(waiting):
                waiting.remove(pipe)
                replies.append(pipe.recv())
                if isinstance(replies[-1], str):
                    raise RuntimeError(replies[-1])
        seconds, losses, sent, peaks = zip(*replies, strict=True)
        self.figures.losses += losses[0]
        self.figures.sent, self.figures.peak = sum(sent), max(peaks)
        return max(seconds)


def compare(
    trainers: Mapping[str, Trainer],
    ranks: int,
    turns: int,
    steps: int,
    device: str = "cpu",
    threads: int = 1,
    warm_up: int = 2,
    tolerance: float = 2e-3,
    alone: Collection[str] = (),
) -> dict[str, Figures]:
    """Raises unless all the trainers reach the same loss, to within `tolerance`. Those in `alone` get one rank."""
    with contextlib.ExitStack() as stack:
        teams = {
            name: _Team(stack, trainer, 1 if name in alone else ranks, device, threads)
            for name, trainer in trainers.items()
        }
        for team in teams.values():
            team.run(warm_up)
        for turn in range(turns):
            for team in list(teams.values())[:: -1 if turn % 2 else 1]:
                team.figures.turns.append(team.run(steps))
    losses = {name: team.figures.losses[-1] for name, team in teams.items()}
    if not max(losses.values()) - min(losses.values()) <= tolerance * max(losses.values()):
        raise RuntimeError(f"the trainers did not reach the same loss: {losses}")
    return {name: team.figures for name, team in teams.items()}
