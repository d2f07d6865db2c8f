"""The engine workload on two ranks of one thread, beside each peer that is installed."""

import argparse
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import tables
from benchmarks.best import at_their_best
from benchmarks.ours import gacc
from benchmarks.peers import Ddp, DeepSpeed, Fsdp
from benchmarks.teams import Figures, Trainer, compare
from benchmarks.workload import Workload


def main(options: argparse.Namespace) -> None:
    work = Workload(1, 64, 100, 8) if options.tiny else Workload()

    def deepspeed(stage: int) -> dict[str, Trainer]:
        return {f"DeepSpeed stage {stage}": DeepSpeed(work, stage)} if find_spec("deepspeed") else {}

    timm = {"DDP + timm LAMB": Ddp(work, "timm")} if find_spec("timm") else {}
    dense = replace(work, all_labelled=True)
    heats: dict[str, tuple[Trainer, dict[str, Trainer]]] = {
        "stage0": (gacc(work, 0), {"DDP + fused AdamW": Ddp(work)}),
        "stage1": (
            gacc(work, 1),
            {"DDP + fused AdamW": Ddp(work), "ZeroRedundancyOptimizer": Ddp(work, "zero"), **deepspeed(1)},
        ),
        "lamb": (gacc(work, 1, "Lamb"), timm),
        "stage2": (gacc(work, 2), deepspeed(2)),
        "stage3": (gacc(work, 3), {"FSDP2, resharded": Fsdp(work), **deepspeed(3)}),
        "all_labelled": (gacc(dense, 1), {"DDP + fused AdamW": Ddp(dense)}),
    }
    results, settled = {}, {}
    for heat, (ours, peers) in heats.items():
        if options.only and heat not in options.only:
            continue
        trainers = {}
        for name, trainer in {"gacc": ours, **peers}.items():
            if repr(trainer) not in settled:
                settled[repr(trainer)] = at_their_best({name: trainer}, 2, options.turns, not options.tiny, steps=2)
            trainers |= settled[repr(trainer)]
        results[heat] = compare(trainers, 2, options.turns, steps=2)
        tables.trainers(f"Engine workload: {heat}", results[heat], next(iter(trainers)))
    if options.plots:
        plot(results, options.plots / "engine.png")


def plot(results: dict[str, dict[str, Figures]], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [(f"{heat}: {name}", name, f) for heat, figures in results.items() for name, f in figures.items()]
    figure = Figure((10, 1 + 0.28 * len(bars)), layout="tight")
    axes = figure.subplots()
    spread = [[f.seconds - min(f.turns) for *_, f in bars], [max(f.turns) - f.seconds for *_, f in bars]]
    colours = ["tab:blue" if name.startswith("gacc") else "silver" for _, name, _ in bars]
    axes.barh([label for label, *_ in bars], [f.seconds for *_, f in bars], xerr=spread, color=colours)
    axes.invert_yaxis()
    axes.set_xlabel("seconds for an update: median and range")
    figure.savefig(path, dpi=110)
