"""A tiny BERT for 2,500 updates at stage 2, with one broadcast group and with four."""

import argparse
import statistics
from pathlib import Path

from benchmarks import command, tables

KEYS = ["+recipe=bert", "launch.nproc=2", "sharding.stage=2", "bucket.size_mb=0.5", "batch.size=16", "device=cpu"]


def plot(curves: dict[int, list[float]], path: Path, window: int = 50) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="tight")
    axes = figure.subplots()
    styles = {"lw": 4, "alpha": 0.4}, {"lw": 1, "c": "k"}
    for (groups, losses), style in zip(curves.items(), styles, strict=True):
        ends = range(min(window, len(losses)), len(losses) + 1, 10)
        means = [statistics.fmean(losses[max(end - window, 0) : end]) for end in ends]
        axes.plot(ends, means, label=f"groups.broadcast={groups}", **style)
    axes.set(xlabel="update", ylabel=f"loss, mean of {window} updates")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(options: argparse.Namespace) -> None:
    steps = 3 if options.tiny else 2500
    keys = [*KEYS, f"train.steps={steps}", "optimizer.lr=3e-3", "eval.every=null"]
    curves = {}
    results = []
    for groups in (1, 4):
        rows = command.train(*keys, f"groups.broadcast={groups}")
        curves[groups] = [row["loss"] for row in rows if row["kind"] == "train"]
        results.append((groups, f"{curves[groups][0]:.6f}", f"{rows[-1]['eval_loss']:.6f}"))
    gap = max(abs(one - four) for one, four in zip(curves[1], curves[4], strict=True))
    title = f"{steps} updates at stage 2; the largest difference between the two losses is {gap:g}"
    tables.table(title, ("groups.broadcast", "first loss", "last eval_loss"), results)
    if options.plots:
        plot(curves, options.plots / "broadcast-groups.png")
