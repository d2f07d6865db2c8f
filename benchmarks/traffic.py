"""Bytes on the wire at each stage, beside the least that the algorithm needs."""

import argparse

from benchmarks import tables
from benchmarks.ours import gacc
from benchmarks.teams import compare
from benchmarks.workload import Workload

RANKS = 2


def main(options: argparse.Namespace) -> None:
    work = Workload(1, 64, 100, 8) if options.tiny else Workload()
    size = 4 * sum(p.numel() for p in work.model().parameters()) * (RANKS - 1)
    trainers = {f"stage {stage}": gacc(work, stage, ops={"backend": "torch"}) for stage in range(4)}
    for keep in ("backward", "update"):
        kept = gacc(work, 3, ops={"backend": "torch"}, sharding={"keep_gathered": keep})
        trainers[f"stage 3, keep_gathered={keep}"] = kept
    formulas = 2, 2, work.steps + 1, 3 * work.steps, 2 * work.steps, work.steps + 1
    figures = compare(trainers, RANKS, turns=1, steps=2, warm_up=1)
    rows = [
        (name, f"{f.sent / 1e6:.1f}", f"{'at most ' * name.startswith('stage 3')}{times * size / 1e6:.1f}")
        for (name, f), times in zip(figures.items(), formulas, strict=True)
    ]
    tables.table("Traffic for an update of the engine workload", ("", "MB sent", "MB by the formula"), rows)
