"""Held-out loss against tokens for Muon and for AdamW, each at its best rate, on a small Llama and real text."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.curve import rows
from benchmarks.nanogpt import split

RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3)
SEEDS = (0, 1, 2)
SEQUENCES, LENGTH, STEPS = 16, 128, 480
KEYS = [
    *("+recipe=llama", "device=cpu", f"data.seq_len={LENGTH}", f"batch.size={SEQUENCES}", "schedule=wsd"),
    *("optimizer.betas=[0.9,0.95]", "optimizer.weight_decay=0.1"),
]

Curve = dict[int, float]
"""The held-out loss, by the tokens trained on."""


def curve(keys: list[str], optimizer: str, rate: float, seed: int) -> Curve:
    run = rows(*KEYS, *keys, f"optimizer={optimizer}", f"optimizer.lr={rate}", f"seed={seed}")
    return {row["step"] * SEQUENCES * LENGTH: row["eval_loss"] for row in run if row["kind"] == "eval"}


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="tight")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot([tokens / 1e6 for tokens in losses], list(losses.values()), marker="o", label=name)
    axes.set(xlabel="millions of tokens", ylabel="held-out loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(options: argparse.Namespace) -> None:
    if options.text is None:
        print("\nmuon_loss is skipped: give the path of Tiny Shakespeare with --text FILE.")
        return
    steps, rates, seeds = (2, RATES[:1], SEEDS[:1]) if options.tiny else (STEPS, RATES, SEEDS)
    ends, means, spreads = {}, {}, []
    with tempfile.TemporaryDirectory() as folder:
        keys = [*split(options.text, Path(folder)), f"train.steps={steps}", f"eval.every={max(steps // 6, 1)}"]
        keys.append(f"schedule.warmup_steps={min(30, steps // 3)}")
        for optimizer in ("adamw", "muon"):
            tuning = {rate: curve(keys, optimizer, rate, seeds[0]) for rate in rates}
            ends[optimizer] = {rate: losses[max(losses)] for rate, losses in tuning.items()}
            best = min(rates, key=ends[optimizer].__getitem__)
            runs = [tuning[best], *(curve(keys, optimizer, best, seed) for seed in seeds[1:])]
            means[f"{optimizer}, lr {best:g}"] = {at: sum(run[at] for run in runs) / len(runs) for at in runs[0]}
            spreads.append("{:.3f} to {:.3f}".format(*(pick(run[max(run)] for run in runs) for pick in (min, max))))
    by_rate = [(name, *(f"{loss:.3f}" for loss in losses.values())) for name, losses in ends.items()]
    tables.table(f"The last held-out loss, with seed {seeds[0]}", ("rate", *(f"{rate:g}" for rate in rates)), by_rate)
    header = ("tokens", *(f"{tokens:,}" for tokens in next(iter(means.values()))), "the last, over seeds")
    by_tokens = [
        (name, *(f"{loss:.3f}" for loss in losses.values()), spread)
        for (name, losses), spread in zip(means.items(), spreads, strict=True)
    ]
    tables.table(f"Held-out loss at the best rate, the mean of {len(seeds)} seeds", header, by_tokens)
    if options.plots:
        plot(means, options.plots / "muon.png")
