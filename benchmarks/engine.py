"""The engine workload on two ranks of one thread, beside each peer that is installed."""

import argparse
from importlib.util import find_spec

from benchmarks import tables
from benchmarks.ours import gacc
from benchmarks.peers import Ddp, DeepSpeed, Fsdp
from benchmarks.teams import Trainer, compare
from benchmarks.workload import Workload


def main(options: argparse.Namespace) -> None:
    work = Workload(1, 64, 100, 8) if options.tiny else Workload()

    def deepspeed(stage: int) -> dict[str, Trainer]:
        return {f"DeepSpeed stage {stage}": DeepSpeed(work, stage)} if find_spec("deepspeed") else {}

    timm = {"DDP + timm LAMB": Ddp(work, "timm")} if find_spec("timm") else {}
    heats: dict[str, dict[str, Trainer]] = {
        "stage0": {"gacc": gacc(work, 0), "DDP + fused AdamW": Ddp(work)},
        "stage1": {
            "gacc": gacc(work, 1),
            "DDP + fused AdamW": Ddp(work),
            "ZeroRedundancyOptimizer": Ddp(work, "zero"),
            **deepspeed(1),
        },
        "lamb": {"gacc": gacc(work, 1, "Lamb"), **timm},
        "stage2": {"gacc": gacc(work, 2), **deepspeed(2)},
        "stage3": {"gacc": gacc(work, 3), "FSDP2, resharded": Fsdp(work), **deepspeed(3)},
    }
    for name, trainers in heats.items():
        if not options.only or name in options.only:
            tables.trainers(f"Engine workload: {name}", compare(trainers, 2, options.turns, steps=3), "gacc")
