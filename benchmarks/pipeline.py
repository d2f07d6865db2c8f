"""A GPT on two pipeline stages: activation memory against K, and the time beside the schedule's ideal."""

import argparse
import functools
import weakref
from typing import Any

import torch

from benchmarks import tables
from benchmarks.ours import Gacc
from benchmarks.teams import Step, compare
from gacc.launcher.distributed.world import World

STAGES = 2
SCHEDULES = ("1f1b", "gpipe")


def trainer(tiny: bool, micro_batches: int, stages: int, schedule: str = "1f1b") -> Gacc:
    model = {"layers": 2, "hidden": 16, "heads": 2} if tiny else {"layers": 8, "hidden": 192, "heads": 3}
    data = {"tokenizer": "bytes", "seq_len": 16 if tiny else 128}
    return Gacc(
        {
            "task": {"_target_": "gacc.recipes.gpt.GptTask", "model": model | {"dropout": 0.0}, "data": data},
            "batch": {"size": 2 * micro_batches},
            "accumulation": {"steps": micro_batches},
            "pipeline": {"stages": stages, "schedule": schedule},
        }
    )


def activations(base: Gacc, world: World) -> Step:
    """In place of a loss, each step gives the most bytes that any rank had saved for backward at once."""
    running = base(world)
    weights = {p.untyped_storage().data_ptr() for p in running.job.root.parameters()}
    live: dict[int, list[int]] = {}  # By a storage's address: its size, once for each saved tensor that uses it.
    peak = 0

    class Saved:
        def __init__(self, tensor: torch.Tensor) -> None:
            nonlocal peak
            self.tensor = tensor.detach()
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                uses = live.setdefault(storage.data_ptr(), [])
                uses.append(storage.nbytes())
                weakref.finalize(self, uses.pop)
                peak = max(peak, sum(sizes[-1] for sizes in live.values() if sizes))

    def step() -> Any:
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            running()
        return max(world.gather(peak))

    return step


def _rows(micro_batches: int, options: argparse.Namespace) -> list[tuple[object, ...]]:
    """One for each schedule."""
    pipelines = {name: trainer(options.tiny, micro_batches, STAGES, name) for name in SCHEDULES}
    watched = {name: functools.partial(activations, each) for name, each in pipelines.items()}
    peaks = compare(watched, STAGES, turns=0, steps=0, warm_up=1, tolerance=1)
    whole = trainer(options.tiny, micro_batches, stages=1)
    times = compare(pipelines | {"whole": whole}, STAGES, options.turns, steps=2, alone={"whole"})
    ideal = times["whole"].seconds / STAGES * (micro_batches + STAGES - 1) / micro_batches
    return [
        (micro_batches, name, tables.megabytes(peaks[name].losses[0], 1), times[name].timing(), f"{ideal * 1e3:.0f}")
        for name in SCHEDULES
    ]


def main(options: argparse.Namespace) -> None:
    counts = (2, 4) if options.tiny else (2, 4, 16)
    rows = []
    for micro_batches in counts:
        rows += _rows(micro_batches, options)
    header = ("K", "schedule", "peak MB of activations", "ms for an update", "ideal ms")
    tables.table("Two stages. The ideal is one rank's time / 2 x (K + 1) / K", header, rows)
