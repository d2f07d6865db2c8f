"""Dropout keyed by the sample, beside torch's: the time of an update, and with --text the held-out loss."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import command, tables
from benchmarks.options import is_chosen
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
STEPS = 600
TRAINED_BYTES = 12_000
"""So few that the model overfits, and dropout matters."""
HELD_OUT_BYTES = 50_000


class UnkeyedGpt(GptTask):
    keyed_dropout = False


def unkeyed(tree: dict[str, Any], world: World) -> Running:
    TextTask.keyed_dropout = False  # This process runs no other trainer.
    return Running(tree, world)


def _chosen_models(options: argparse.Namespace) -> list[str]:
    if options.tiny and not options.only:
        return ["gpt"]
    return [name for name in MODELS if is_chosen(name, options)]


def times(options: argparse.Namespace) -> None:
    size = [*SMALL, "model.heads=2"] if options.tiny else []
    results = []
    for name in _chosen_models(options):
        tree = composed(*MODELS[name], *size, "schedule=constant", "optimizer.lr=1e-5", "device=cpu")
        trainers = {"keyed": Gacc(tree), "torch's": functools.partial(unkeyed, tree)}
        keyed, torchs = compare(trainers, 1, options.turns, steps=2, threads=2, tolerance=0.05).values()
        peaks = tables.megabytes(keyed.peak), tables.megabytes(torchs.peak)
        results.append((name, keyed.timing(), torchs.timing(), keyed.speed_over(torchs), *peaks))
    header = ("model", "keyed, ms", "torch's, ms", "speed", "keyed, peak MB", "torch's, peak MB")
    tables.table("An update with dropout, on one rank of two threads", header, results)


def losses(text: Path, tiny: bool) -> None:
    steps = 2 if tiny else STEPS
    seeds = SEEDS[:1] if tiny else SEEDS
    cut = 1000 if tiny else TRAINED_BYTES
    kinds = {"keyed": [], "torch's": [f"task._target_={__name__}.UnkeyedGpt"], "none": ["model.dropout=0"]}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        data = text.read_bytes()
        train = Path(folder, "train.txt")
        train.write_bytes(data[:cut])
        held_out = Path(folder, "eval.txt")
        held_out.write_bytes(data[cut : cut + (cut if tiny else HELD_OUT_BYTES)])
        keys = [
            "+recipe=gpt",
            f"data.path={train}",
            f"data.eval_path={held_out}",
            "data.stride=1",
            "model.layers=2",
            "model.dropout=0.1",
            f"train.steps={steps}",
            "optimizer.lr=4e-3",
            "eval.every=null",
            "device=cpu",
        ]
        for name, more in kinds.items():
            ends = [command.train(*keys, *more, f"seed={seed}")[-1]["eval_loss"] for seed in seeds]
            results.append((name, f"{statistics.mean(ends):.3f}", ", ".join(f"{end:.3f}" for end in ends)))
    tables.table(f"Held-out loss after {steps} updates", ("dropout", "mean", "by seed"), results)


def main(options: argparse.Namespace) -> None:
    if options.only != ["loss"]:
        times(options)
    if options.text and is_chosen("loss", options):
        losses(options.text, options.tiny)
