"""Time and peak memory of a whole `gacc train` of 5 updates, on a small token file and on a sparse one of 100 GB."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import tables

SIZES = {"4 MB": 4 * 10**6, "100 GB": 10**11}
"""The first is large enough to hold out as many samples as the second."""


def measure(path: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        keys = ["+recipe=llama", "device=cpu", "train.steps=5", f"data.path={path}", f"run.dir={folder}"]
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "gacc.launcher", "train", *keys], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"gacc train failed on {path}")
        return time.perf_counter() - started, 1024 * usage.ru_maxrss


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{size}.bin") for name, size in SIZES.items()}
        for name, path in paths.items():
            np.random.default_rng(0).integers(256, size=min(SIZES.values()) // 2, dtype=np.uint16).tofile(path)
            os.truncate(path, SIZES[name])
        turns = [{name: measure(path) for name, path in paths.items()} for _ in range(options.turns)]
    rows = []
    for name in SIZES:
        seconds, peaks = zip(*(turn[name] for turn in turns), strict=True)
        timing = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        rows.append((name, timing, f"{max(peaks) / 1e6:.0f}"))
    tables.table("Five updates, a save and an evaluation", ("token file", "seconds", "peak resident MB"), rows)
