"""How long training pauses for a checkpoint of the engine workload, beside a blocking `torch.save`."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import tables
from benchmarks.figures import milliseconds
from benchmarks.ours import Gacc, gacc
from benchmarks.teams import Step, compare
from benchmarks.workload import engine_workload
from gacc.launcher.checkpoint.save import Saver
from gacc.launcher.config.schema import Checkpoint, Eval
from gacc.launcher.distributed.world import World

STAGING = {"copying it all": 1e6, "with the default for CPUs": "auto"}


def saving(trainer: Gacc, folder: Path, world: World) -> Step:
    """Each call trains, saves both ways, and notes the times in a file."""
    running = trainer(world)
    state = running.job.state
    savers = [Saver(state, folder / name, Checkpoint(staging_mb=mb, keep=1), Eval()) for name, mb in STAGING.items()]

    def blocking(sync: bool) -> None:
        with (folder / f"rank-{world.rank}.pt").open("wb") as file:
            torch.save({entry.key: x.clone() for entry, x in state.values(state.contents())}, file)
            file.flush()
            if sync:
                os.fsync(file.fileno())

    def timed(work: Callable[[], object]) -> float:
        world.gather(None)
        started = time.perf_counter()
        work()
        return max(world.gather(time.perf_counter() - started))

    def step() -> float:
        update = timed(running)
        times = []
        for saver in savers:
            state.progress.step += 1  # A step is saved only once.
            pause = timed(saver.start)
            delay = timed(running) - update
            times += [pause, delay]
            saver.finish()
        times += [timed(functools.partial(blocking, sync)) for sync in (False, True)]
        if world.rank == 0:
            with (folder / "times").open("a") as file:
                print(*times, file=file)
        return 1.0

    return step


def main(options: argparse.Namespace) -> None:
    work = engine_workload(options.tiny)
    with tempfile.TemporaryDirectory() as name:
        trainer = functools.partial(saving, gacc(work, 1, ops={"backend": "torch"}), Path(name))
        compare({"gacc": trainer}, 2, options.turns, steps=1, warm_up=1)
        _warm_up, *lines = Path(name, "times").read_text().splitlines()
        size = sum(path.stat().st_size for path in Path(name).glob("*.pt"))
    labels = []
    for staging in STAGING:
        labels += [f"gacc, {staging}: the pause", f"gacc, {staging}: the next update's delay"]
    labels += ["torch.save on each rank", "torch.save and fsync"]
    turns = [map(float, line.split()) for line in lines]
    columns = zip(*turns, strict=True)
    rows = [(label, milliseconds(column)) for label, column in zip(labels, columns, strict=True)]
    tables.table(f"Saving {size / 1e6:.0f} MB from two ranks", ("", "ms"), rows)
