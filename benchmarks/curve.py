"""A tiny BERT for 2,500 updates at stage 2, with one broadcast group and with four."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import tables

KEYS = ["+recipe=bert", "launch.nproc=2", "sharding.stage=2", "bucket.size_mb=0.5", "batch.size=16", "device=cpu"]


def rows(*overrides: str) -> list[dict]:
    """The metrics of a `gacc train` run."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "gacc.launcher", "train", *overrides, f"run.dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def plot(curves: dict[int, list[float]], path: Path, window: int = 50) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="tight")
    axes = figure.subplots()
    for (groups, losses), style in zip(curves.items(), ({"lw": 4, "alpha": 0.4}, {"lw": 1, "c": "k"}), strict=True):
        ends = range(min(window, len(losses)), len(losses) + 1, 10)
        means = [sum(part := losses[max(end - window, 0) : end]) / len(part) for end in ends]
        axes.plot(ends, means, label=f"groups.broadcast={groups}", **style)
    axes.set(xlabel="update", ylabel=f"loss, mean of {window} updates")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(options: argparse.Namespace) -> None:
    steps = 3 if options.tiny else 2500
    runs = {
        g: rows(*KEYS, f"train.steps={steps}", "optimizer.lr=3e-3", "eval.every=null", f"groups.broadcast={g}")
        for g in (1, 4)
    }
    curves = {groups: [row["loss"] for row in run if row["kind"] == "train"] for groups, run in runs.items()}
    gap = max(abs(a - b) for a, b in zip(*curves.values(), strict=True))
    results = [(groups, f"{curves[groups][0]:.6f}", f"{run[-1]['eval_loss']:.6f}") for groups, run in runs.items()]
    title = f"{steps} updates at stage 2; the largest difference between the two losses is {gap:g}"
    tables.table(title, ("groups.broadcast", "first loss", "last eval_loss"), results)
    if options.plots:
        plot(curves, options.plots / "broadcast-groups.png")
