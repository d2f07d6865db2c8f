"""Held-out loss against tokens for Muon and for AdamW, each at its best rate, on a small Llama and real text."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks import command, tables
from benchmarks.nanogpt import split

RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3)
SEEDS = (0, 1, 2)
SEQUENCES = 16
LENGTH = 128
STEPS = 480
KEYS = [
    "+recipe=llama",
    "device=cpu",
    f"data.seq_len={LENGTH}",
    f"batch.size={SEQUENCES}",
    "schedule=wsd",
    "optimizer.betas=[0.9,0.95]",
    "optimizer.weight_decay=0.1",
]
TINY = ["model.layers=1", "model.hidden=16", "model.ffn=32", "data.seq_len=16"]

Curve = dict[int, float]
"""The held-out loss, by the tokens trained on."""


def curve(keys: list[str], optimizer: str, rate: float, seed: int) -> Curve:
    rows = command.train(*KEYS, *keys, f"optimizer={optimizer}", f"optimizer.lr={rate}", f"seed={seed}")
    return {row["step"] * SEQUENCES * LENGTH: row["eval_loss"] for row in rows if row["kind"] == "eval"}


def last_loss(losses: Curve) -> float:
    return losses[max(losses)]


def mean_curve(curves: list[Curve]) -> Curve:
    return {tokens: statistics.fmean(each[tokens] for each in curves) for tokens in curves[0]}


def print_rates(last_losses: dict[str, dict[float, float]], rates: tuple[float, ...], seed: int) -> None:
    rows = []
    for optimizer, by_rate in last_losses.items():
        rows.append([optimizer] + [f"{loss:.3f}" for loss in by_rate.values()])
    header = ["rate"] + [f"{rate:g}" for rate in rates]
    tables.table(f"The last held-out loss, with seed {seed}", header, rows)


def print_curves(curves_by_name: dict[str, list[Curve]]) -> None:
    """Each name has a curve for each seed."""
    rows = []
    for name, curves in curves_by_name.items():
        means = [f"{loss:.3f}" for loss in mean_curve(curves).values()]
        ends = [last_loss(each) for each in curves]
        rows.append((name, *means, f"{min(ends):.3f} to {max(ends):.3f}"))
    by_seed = next(iter(curves_by_name.values()))
    token_counts = [f"{tokens:,}" for tokens in by_seed[0]]
    header = ("tokens", *token_counts, "the last, over seeds")
    tables.table(f"Held-out loss at the best rate, the mean of {len(by_seed)} seeds", header, rows)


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
    steps = 2 if options.tiny else STEPS
    rates = RATES[:1] if options.tiny else RATES
    seeds = SEEDS[:1] if options.tiny else SEEDS
    last_losses = {}
    best_curves = {}
    with tempfile.TemporaryDirectory() as folder:
        keys = [
            *split(options.text, Path(folder)),
            *(TINY if options.tiny else []),
            f"train.steps={steps}",
            f"eval.every={max(steps // 6, 1)}",
            f"schedule.warmup_steps={min(30, steps // 3)}",
        ]
        for optimizer in ("adamw", "muon"):
            by_rate = {rate: curve(keys, optimizer, rate, seeds[0]) for rate in rates}
            last_losses[optimizer] = {rate: last_loss(losses) for rate, losses in by_rate.items()}
            best_rate = min(rates, key=last_losses[optimizer].get)
            other_seeds = [curve(keys, optimizer, best_rate, seed) for seed in seeds[1:]]
            best_curves[f"{optimizer}, lr {best_rate:g}"] = [by_rate[best_rate], *other_seeds]
    print_rates(last_losses, rates, seeds[0])
    print_curves(best_curves)
    if options.plots:
        means = {name: mean_curve(curves) for name, curves in best_curves.items()}
        plot(means, options.plots / "muon.png")
