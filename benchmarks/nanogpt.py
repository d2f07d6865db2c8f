"""nanoGPT's CPU example: a small GPT on the bytes of Tiny Shakespeare, on one rank and on two at stage 2."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import command, tables

TRAINING_SHARE = 0.9
KEYS = [
    "+recipe=gpt",
    "model=gpt_tiny",
    "model.dropout=0",
    "task.bias=false",
    "device=cpu",
    "eval.every=null",
    "data.tokenizer=bytes",
    "data.seq_len=64",
    "batch.size=12",
    "clip.max_norm=1",
    "optimizer.lr=1e-3",
    "optimizer.betas=[0.9,0.99]",
    "optimizer.weight_decay=0.1",
    "schedule.min_lr=1e-4",
    "data.stride=1",  # nanoGPT starts a window at any byte.
]
LAYOUTS = {"1 rank": ["launch.nproc=1"], "2 ranks, stage 2": ["launch.nproc=2", "sharding.stage=2"]}


def split(path: Path, folder: Path) -> list[str]:
    """Writes a text's first part and the rest as two files, and returns the keys that name them."""
    text = path.read_bytes()
    cut = int(TRAINING_SHARE * len(text))
    train = folder / "train.txt"
    train.write_bytes(text[:cut])
    held_out = folder / "eval.txt"
    held_out.write_bytes(text[cut:])
    return [f"data.path={train}", f"data.eval_path={held_out}"]


def main(options: argparse.Namespace) -> None:
    if options.text is None:
        print("\nnanogpt is skipped: give the path of Tiny Shakespeare with --text FILE.")
        return
    steps = 3 if options.tiny else 2000
    results = []
    with tempfile.TemporaryDirectory() as folder:
        paths = split(options.text, Path(folder))
        for name, layout in LAYOUTS.items():
            rows = command.train(*KEYS, *layout, *paths, f"train.steps={steps}")
            seconds = sum(row["seconds"] for row in rows if row["kind"] == "train")
            results.append((name, f"{rows[-1]['eval_loss']:.4f}", f"{seconds:.0f}"))
    tables.table(f"nanoGPT's CPU example, {steps} updates", ("layout", "eval_loss", "seconds of updates"), results)
