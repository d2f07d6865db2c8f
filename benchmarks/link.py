"""What overlap and more communicators gain at stage 2, on a link as slow as the compute.

It starts itself again on a private, rate-limited loopback, which needs root and iproute2.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import tables
from benchmarks.options import is_chosen
from benchmarks.ours import Gacc, gacc
from benchmarks.teams import compare
from benchmarks.workload import Workload, engine_workload

WORKLOADS = {
    # Over half of it is the tied embedding, which is last in backward and first in forward: nothing can hide it.
    "engine": Workload(micro_batch=4, steps=1),
    "deep": Workload(layers=8, vocabulary=2048, micro_batch=4, steps=1),
    "tiny": engine_workload(tiny=True),
}


def trainer(name: str, *, reduce: bool, broadcast: bool, groups: int = 1) -> Gacc:
    """`reduce` and `broadcast` say which of the two overlaps with the compute."""
    return gacc(
        WORKLOADS[name],
        zero_stage=2,
        bucket={"overlap": reduce, "size_mb": 0.05 if name == "tiny" else 12.5},
        sharding={"overlap": broadcast},
        groups={"broadcast": groups, "reduce": groups},
    )


def on_the_link(work: str, turns: int, title: str) -> None:
    trainers = {
        "no overlap": trainer(work, reduce=False, broadcast=False),
        "reduce overlap": trainer(work, reduce=True, broadcast=False),
        "broadcast overlap": trainer(work, reduce=False, broadcast=True),
        "both": trainer(work, reduce=True, broadcast=True),
        "both, 2 groups": trainer(work, reduce=True, broadcast=True, groups=2),
        "both, 4 groups": trainer(work, reduce=True, broadcast=True, groups=4),
    }
    figures = compare(trainers, 2, turns, steps=2, warm_up=2)
    rows = [(name, each.timing(), each.speed_over(figures["no overlap"])) for name, each in figures.items()]
    tables.table(title, ("", "ms for an update", "speed"), rows)


def _chosen_workloads(options: argparse.Namespace) -> list[str]:
    if options.tiny:
        return ["tiny"]
    return [name for name in ("engine", "deep") if is_chosen(name, options)]


def main(options: argparse.Namespace) -> None:
    if os.geteuid() != 0 or not shutil.which("tc", path=f"{os.environ['PATH']}:/usr/sbin"):
        print("\nSlow link: not measured, since it needs root and iproute2")
        return
    for work in _chosen_workloads(options):
        free = compare({"gacc": trainer(work, reduce=True, broadcast=True)}, 2, turns=2, steps=2)["gacc"]
        rate = round(8 * free.sent / free.seconds / 1e6)
        title = f"The {work} workload on a link of {rate} Mbit/s, where its traffic takes {free.seconds * 1e3:.0f} ms"
        inside = [sys.executable, "-m", __name__, work, str(options.turns), title]
        subprocess.run([Path(__file__).with_name("slow-link"), f"{rate}mbit", *inside], check=True)


if __name__ == "__main__":
    on_the_link(sys.argv[1], int(sys.argv[2]), sys.argv[3])
