"""Running the `gacc` command in a new process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_GACC = (sys.executable, "-m", "gacc.launcher")


def train(*overrides: str) -> list[dict[str, Any]]:
    """Returns the rows of the run's `metrics.jsonl`."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*_GACC, "train", *overrides, f"run.dir={folder}"], check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def first_adapter(folder: Path, *overrides: str) -> None:
    """Writes the adapter with which a LoRA run starts, for `peft`."""
    with tempfile.TemporaryDirectory() as run:
        standstill = "train.steps=1", "optimizer.lr=0", f"run.dir={run}"
        subprocess.run([*_GACC, "train", *overrides, *standstill], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([*_GACC, "export", run, folder, "--adapter"], check=True, stdout=subprocess.DEVNULL)


def seconds_and_peak_bytes(*words: str) -> tuple[float, int]:
    started = time.perf_counter()
    with subprocess.Popen([*_GACC, *words], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"gacc {' '.join(words)} failed")
    return time.perf_counter() - started, 1024 * usage.ru_maxrss
