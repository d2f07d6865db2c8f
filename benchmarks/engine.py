"""The engine workload on two ranks of one thread, beside each peer that is installed."""

import argparse
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.best import KeepingPages, at_their_best
from benchmarks.ours import Gacc, gacc
from benchmarks.peers import Ddp, DeepSpeed, Fsdp
from benchmarks.teams import Figures, Trainer, compare
from benchmarks.workload import Workload


def _skipping(trainer: Any) -> Trainer:
    """The trainer with a loss that skips the rows with no label: gacc by its call, and a peer by their indices."""
    if isinstance(trainer, KeepingPages):
        return KeepingPages(_skipping(trainer.trainer))
    if isinstance(trainer, Gacc):
        return replace(trainer, tree=trainer.tree | {"task": trainer.tree["task"] | {"head": "call"}})
    return replace(trainer, work=replace(trainer.work, head="by hand"))


def main(options: argparse.Namespace) -> None:
    work = replace(Workload(1, 64, 100, 8) if options.tiny else Workload(), head="plain")

    def deepspeed(stage: int) -> dict[str, Trainer]:
        return {f"DeepSpeed stage {stage}": DeepSpeed(work, stage)} if find_spec("deepspeed") else {}

    timm = {"DDP + timm LAMB": Ddp(work, "timm")} if find_spec("timm") else {}
    heats: dict[str, tuple[Trainer, dict[str, Trainer]]] = {
        "stage0": (gacc(work, 0), {"DDP + fused AdamW": Ddp(work)}),
        "stage1": (
            gacc(work, 1),
            {"DDP + fused AdamW": Ddp(work), "ZeroRedundancyOptimizer": Ddp(work, "zero"), **deepspeed(1)},
        ),
        "lamb": (gacc(work, 1, "Lamb"), timm),
        "stage2": (gacc(work, 2), deepspeed(2)),
        "stage3": (gacc(work, 3), {"FSDP2, resharded": Fsdp(work), **deepspeed(3)}),
    }
    results, settled = {}, {}
    for heat, (ours, peers) in heats.items():
        if options.only and heat not in options.only:
            continue
        plain: dict[str, Trainer] = {}
        for name, trainer in {"gacc": ours, **peers}.items():
            if repr(trainer) not in settled:
                settled[repr(trainer)] = at_their_best({name: trainer}, 2, options.turns, not options.tiny, steps=2)
            plain |= settled[repr(trainer)]
        skipping = {name: _skipping(trainer) for name, trainer in plain.items()}
        skipping |= {f"{name}, plain loss": plain[name] for name in list(plain)[1:2]}
        for title, trainers in {f"{heat}, plain loss": plain, f"{heat}, skipping rows": skipping}.items():
            results[title] = compare(trainers, 2, options.turns, steps=2)
            tables.trainers(f"Engine workload: {title}", results[title], next(iter(trainers)))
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
