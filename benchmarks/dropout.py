"""Dropout keyed by the sample, beside torch's: the time of an update, and with --text the held-out loss."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.curve import rows
from benchmarks.ours import Gacc, Running
from benchmarks.recipes import BERT, SMALL, composed
from benchmarks.teams import compare
from gacc.launcher.distributed.world import World
from gacc.recipes.gpt import GptTask
from gacc.recipes.task import TextTask

LONGER = ["data.seq_len=256", "batch.size=4"]
DISTILGPT2 = ["+recipe=hf", "model.pretrained=distilbert/distilgpt2", "data.seq_len=128", "batch.size=4"]
MODELS = {
    "bert": [*BERT, "model.dropout=0.1"],
    "gpt": ["+recipe=gpt", "model=gpt_mini", *LONGER, "model.dropout=0.1"],
    "gpt_tiny": ["+recipe=gpt", "model.dropout=0.1"],
    "llama": ["+recipe=llama", *LONGER, "model.dropout=0.1"],
    "lora": ["+recipe=llama", *LONGER, "lora.rank=16", "lora.dropout=0.1"],
    "transformers": DISTILGPT2,
}
SEEDS = range(5)
STEPS, TRAINED, HELD_OUT = 600, 12_000, 50_000
"""Updates, and bytes of text: so few that the model overfits, and dropout matters."""


class UnkeyedGpt(GptTask):
    keyed_dropout = False
    initialise = GptTask.initialise


def unkeyed(tree: dict[str, Any], world: World) -> Running:
    TextTask.keyed_dropout = False  # This process runs no other trainer.
    return Running(tree, world)


def times(options: argparse.Namespace) -> None:
    results = []
    for name in [name for name in MODELS if name in (options.only or ["gpt"] * options.tiny or MODELS)]:
        size = [*SMALL, "model.heads=2"] * options.tiny
        tree = composed(*MODELS[name], *size, "schedule=constant", "optimizer.lr=1e-5", "device=cpu")
        trainers = {"keyed": Gacc(tree), "torch's": functools.partial(unkeyed, tree)}
        keyed, torchs = compare(trainers, 1, options.turns, steps=2, threads=2, tolerance=0.05).values()
        peaks = (f"{each.peak / 1e6:.0f}" for each in (keyed, torchs))
        results.append((name, keyed.timing(), torchs.timing(), keyed.speed_over(torchs), *peaks))
    header = ("model", "keyed, ms", "torch's, ms", "speed", "keyed, peak MB", "torch's, peak MB")
    tables.table("An update with dropout, on one rank of two threads", header, results)


def losses(text: Path, tiny: bool) -> None:
    steps, seeds = (2, SEEDS[:1]) if tiny else (STEPS, SEEDS)
    kinds = {"keyed": [], "torch's": [f"task._target_={__name__}.UnkeyedGpt"], "none": ["model.dropout=0"]}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        train, held_out = Path(folder, "train.txt"), Path(folder, "eval.txt")
        data, cut = text.read_bytes(), 1000 if tiny else TRAINED
        train.write_bytes(data[:cut])
        held_out.write_bytes(data[cut : cut + HELD_OUT])
        keys = ["+recipe=gpt", f"data.path={train}", f"data.eval_path={held_out}", "data.stride=1"]
        keys += ["model.layers=2", "model.dropout=0.1"]
        keys += [f"train.steps={steps}", "optimizer.lr=4e-3", "eval.every=null", "device=cpu"]
        for name, more in kinds.items():
            ends = [rows(*keys, *more, f"seed={seed}")[-1]["eval_loss"] for seed in seeds]
            results.append((name, f"{statistics.mean(ends):.3f}", ", ".join(f"{end:.3f}" for end in ends)))
    tables.table(f"Held-out loss after {steps} updates", ("dropout", "mean", "by seed"), results)


def main(options: argparse.Namespace) -> None:
    if options.only != ["loss"]:
        times(options)
    if options.text and "loss" in (options.only or ["loss"]):
        losses(options.text, options.tiny)
