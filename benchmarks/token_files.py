"""Time and peak memory of a whole `gacc train` of 5 updates, on a small token file and on a sparse one of 100 GB."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import command, tables
from benchmarks.figures import median_and_range

SIZES = {"4 MB": 4 * 10**6, "100 GB": 10**11}
"""The first is large enough to hold out as many samples as the second."""


def measure(path: Path, tiny: bool) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        keys = ["+recipe=llama", "device=cpu", "train.steps=5", f"data.path={path}", f"run.dir={folder}"]
        if tiny:
            keys += ["model.layers=1", "model.hidden=16", "model.ffn=32", "data.seq_len=8", "batch.size=256"]
        return command.seconds_and_peak_bytes("train", *keys)


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{size}.bin") for name, size in SIZES.items()}
        tokens = np.random.default_rng(0).integers(256, size=min(SIZES.values()) // 2, dtype=np.uint16)
        for name, path in paths.items():
            tokens.tofile(path)
            os.truncate(path, SIZES[name])
        turns = []
        for _ in range(options.turns):
            turns.append({name: measure(path, options.tiny) for name, path in paths.items()})
    rows = []
    for name in SIZES:
        seconds, peaks = zip(*(turn[name] for turn in turns), strict=True)
        rows.append((name, median_and_range(seconds, digits=1), tables.megabytes(max(peaks))))
    tables.table("Five updates, a save and an evaluation", ("token file", "seconds", "peak resident MB"), rows)
