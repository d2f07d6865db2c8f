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
from benchmarks.ours import Gacc, gacc
from benchmarks.teams import compare
from benchmarks.workload import Workload


def trainer(tiny: bool, reduce: bool, broadcast: bool, groups: int = 1) -> Gacc:
    work = Workload(1, 64, 100, 8) if tiny else Workload(micro_batch=4, steps=1)
    return gacc(
        work,
        2,
        bucket={"overlap": reduce, "size_mb": 0.05 if tiny else 12.5},
        sharding={"overlap": broadcast},
        groups={"broadcast": groups, "reduce": groups},
    )


def on_the_link(tiny: bool, turns: int, title: str) -> None:
    trainers = {
        "no overlap": trainer(tiny, False, False),
        "reduce overlap": trainer(tiny, True, False),
        "broadcast overlap": trainer(tiny, False, True),
        "both": trainer(tiny, True, True),
        "both, 2 groups": trainer(tiny, True, True, 2),
        "both, 4 groups": trainer(tiny, True, True, 4),
    }
    figures = compare(trainers, 2, turns, steps=3, warm_up=1)
    rows = [(name, f.timing(), f.speed_over(figures["no overlap"])) for name, f in figures.items()]
    tables.table(title, ("", "ms for an update", "speed"), rows)


def main(options: argparse.Namespace) -> None:
    if os.geteuid() != 0 or not shutil.which("tc", path=f"{os.environ['PATH']}:/usr/sbin"):
        print("\nSlow link: not measured, since it needs root and iproute2")
        return
    free = compare({"gacc": trainer(options.tiny, True, True)}, 2, turns=2, steps=2)["gacc"]
    rate = round(8 * free.sent / free.seconds / 1e6)
    title = f"Stage 2 on a link of {rate} Mbit/s, where the traffic takes as long as an update did ({free.timing()} ms)"
    inside = [sys.executable, "-m", __name__, str(int(options.tiny)), str(options.turns), title]
    subprocess.run([Path(__file__).with_name("slow-link"), f"{rate}mbit", *inside], check=True)


if __name__ == "__main__":
    on_the_link(sys.argv[1] == "1", int(sys.argv[2]), sys.argv[3])
