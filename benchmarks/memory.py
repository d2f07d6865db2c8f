"""Each rank's peak memory at each stage: a model of 110M parameters on four ranks, with AdamW in fp32."""

import argparse

from benchmarks import tables
from benchmarks.ours import gacc
from benchmarks.teams import compare
from benchmarks.workload import Workload, engine_workload

RANKS = 4
STATE_VECTORS = 4
"""The weights, the gradients and two moments."""
UNSHARDED_VECTORS = {0: 4, 1: 2, 2: 1, 3: 0}
"""By ZeRO stage, how many of those are whole on every rank."""


def _peak_bytes(work: Workload, zero_stage: int) -> int:
    trainer = gacc(work, zero_stage, ops={"backend": "torch"})
    return compare({"gacc": trainer}, RANKS, turns=1, steps=1, warm_up=1)["gacc"].peak


def main(options: argparse.Namespace) -> None:
    work = Workload(layers=12, hidden=768, length=8, micro_batch=1)
    if options.tiny:
        work = engine_workload(tiny=True)
    parameters = sum(p.numel() for p in work.model().parameters())
    empty = _peak_bytes(Workload(layers=1, hidden=8, vocabulary=8, length=8), zero_stage=1)
    rows = []
    for zero_stage, unsharded in UNSHARDED_VECTORS.items():
        measured = _peak_bytes(work, zero_stage)
        predicted = 4 * parameters * (unsharded + (STATE_VECTORS - unsharded) / RANKS)
        rows.append((zero_stage, *map(tables.megabytes, (measured, measured - empty, predicted))))
    header = ("stage", "peak resident MB", "less a rank with no model", "MB of state by the formula")
    tables.table(f"Memory of a rank, with {parameters / 1e6:.0f}M parameters on {RANKS} ranks", header, rows)
