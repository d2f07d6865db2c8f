"""Each rank's peak memory at each stage: a model of 110M parameters on four ranks, with AdamW in fp32."""

import argparse

from benchmarks import tables
from benchmarks.ours import gacc
from benchmarks.teams import compare
from benchmarks.workload import Workload

RANKS = 4


def main(options: argparse.Namespace) -> None:
    work = Workload(1, 64, 100, 8) if options.tiny else Workload(12, 768, length=8, micro_batch=1)
    size = 4 * sum(p.numel() for p in work.model().parameters())

    def peak(workload: Workload, stage: int) -> int:
        trainer = gacc(workload, stage, ops={"backend": "torch"})
        return compare({"gacc": trainer}, RANKS, turns=1, steps=1, warm_up=1)["gacc"].peak

    empty = peak(Workload(1, 8, 8, 8), 1)
    rows = []
    # Of the four vectors (weights, gradients, two moments), this many are whole on every rank.
    for stage, whole in enumerate((4, 2, 1, 0)):
        measured, predicted = peak(work, stage), size * (whole + (4 - whole) / RANKS)
        rows.append((stage, *(f"{x / 1e6:.0f}" for x in (measured, measured - empty, predicted))))
    header = ("stage", "peak resident MB", "less a rank with no model", "MB of state by the formula")
    tables.table(f"Memory of a rank, with {size / 4e6:.0f}M parameters on {RANKS} ranks", header, rows)
