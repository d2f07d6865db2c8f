"""The engine workload on two ranks of one thread, beside each peer that is installed."""

import argparse
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.best import KeepingPages, at_their_best
from benchmarks.figures import Figures
from benchmarks.options import is_chosen
from benchmarks.ours import Gacc, gacc
from benchmarks.peers import Ddp, DeepSpeed, Fsdp
from benchmarks.teams import Trainer, compare
from benchmarks.workload import Workload, engine_workload

RANKS = 2
STEPS = 2


def _skipping(trainer: Any) -> Trainer:
    """The trainer with a loss that skips the rows with no label: gacc by its call, and a peer by their indices."""
    if isinstance(trainer, KeepingPages):
        return KeepingPages(_skipping(trainer.trainer))
    if isinstance(trainer, Gacc):
        task = trainer.tree["task"] | {"head": "call"}
        return replace(trainer, tree=trainer.tree | {"task": task})
    return replace(trainer, work=replace(trainer.work, head="by hand"))


def _deepspeed(work: Workload, zero_stage: int) -> dict[str, Trainer]:
    if not find_spec("deepspeed"):
        return {}
    return {f"DeepSpeed stage {zero_stage}": DeepSpeed(work, zero_stage)}


def _timm(work: Workload) -> dict[str, Trainer]:
    if not find_spec("timm"):
        return {}
    return {"DDP + timm LAMB": Ddp(work, "timm")}


def _comparisons(work: Workload) -> dict[str, dict[str, Trainer]]:
    """The trainers of each comparison, with gacc first."""
    ddp = {"DDP + fused AdamW": Ddp(work)}
    return {
        "stage0": {"gacc": gacc(work, 0), **ddp},
        "stage1": {"gacc": gacc(work, 1), **ddp, "ZeroRedundancyOptimizer": Ddp(work, "zero"), **_deepspeed(work, 1)},
        "lamb": {"gacc": gacc(work, 1, "Lamb"), **_timm(work)},
        "stage2": {"gacc": gacc(work, 2), **_deepspeed(work, 2)},
        "stage3": {"gacc": gacc(work, 3), "FSDP2, resharded": Fsdp(work), **_deepspeed(work, 3)},
    }


def _skipping_rows(plain: dict[str, Trainer]) -> dict[str, Trainer]:
    """All the trainers skipping rows, and the first peer also with its plain loss, as most users would run it."""
    trainers = {name: _skipping(trainer) for name, trainer in plain.items()}
    peers = list(plain)[1:]
    if peers:
        trainers[f"{peers[0]}, plain loss"] = plain[peers[0]]
    return trainers


def main(options: argparse.Namespace) -> None:
    work = replace(engine_workload(options.tiny), head="plain")
    results = {}
    best_by_trainer = {}  # A trainer that is in two comparisons has its settings searched once.
    for comparison, trainers in _comparisons(work).items():
        if not is_chosen(comparison, options):
            continue
        plain: dict[str, Trainer] = {}
        for name, trainer in trainers.items():
            key = repr(trainer)
            if key not in best_by_trainer:
                search = not options.tiny
                best_by_trainer[key] = at_their_best({name: trainer}, RANKS, options.turns, search, steps=STEPS)
            plain |= best_by_trainer[key]
        for loss, timed in {"plain loss": plain, "skipping rows": _skipping_rows(plain)}.items():
            title = f"{comparison}, {loss}"
            results[title] = compare(timed, RANKS, options.turns, STEPS)
            tables.trainers(f"Engine workload: {title}", results[title])
    if options.plots:
        plot(results, options.plots / "engine.png")


def plot(results: dict[str, dict[str, Figures]], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = {}
    colours = []
    for title, figures in results.items():
        for name, each in figures.items():
            bars[f"{title}: {name}"] = each
            colours.append("tab:blue" if name.startswith("gacc") else "silver")
    medians = [each.seconds for each in bars.values()]
    below = [each.seconds - min(each.turns) for each in bars.values()]
    above = [max(each.turns) - each.seconds for each in bars.values()]

    figure = Figure((10, 1 + 0.28 * len(bars)), layout="tight")
    axes = figure.subplots()
    axes.barh(list(bars), medians, xerr=[below, above], color=colours)
    axes.invert_yaxis()
    axes.set_xlabel("seconds for an update: median and range")
    figure.savefig(path, dpi=110)
