"""Kills a two-rank run with SIGKILL at random moments, and compares its end with an undisturbed run's.

python -m tests.soak --kills 30
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.cli import COMMAND
from tests.launcher.checkpoint.runs import assert_identical

KEYS = ["task._target_=tests.toys.Awkward", "task.dropout=0.2", "task.held_out=4", "optimizer=lamb", "schedule=cosine"]
KEYS += ["device=cpu", "launch.nproc=2", "sharding.stage=2", "batch.size=7", "checkpoint.every=3", "eval.every=5"]


def start(folder, steps):
    command = [*COMMAND, "train", *KEYS, f"train.steps={steps}", f"run.dir={folder}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, f"the run ended with status {process.returncode} before it was killed"
        time.sleep(0.0005)


def kill_once(folder, steps, dice):
    """Returns whether a save was under way."""
    metrics = folder / "metrics.jsonl"
    began = time.time_ns()
    process = start(folder, steps)
    try:
        moment = dice.choice(["start-up", "training", "training", "save", "save"])
        if moment == "start-up":
            time.sleep(dice.uniform(0, 3))
        else:
            wait_for(process, lambda: metrics.exists() and metrics.stat().st_mtime_ns > began)
            time.sleep(dice.uniform(0, 0.15))
        if moment == "save":
            wait_for(process, lambda: any(folder.glob("checkpoints/partial-*")))
            time.sleep(dice.uniform(0, 0.003))
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    time.sleep(0.1)
    return any(folder.glob("checkpoints/partial-*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice, steps = random.Random(options.seed), 15 * options.kills + 30
    with tempfile.TemporaryDirectory() as name:
        killed, calm = Path(name, "killed"), Path(name, "calm")
        in_saves = sum(kill_once(killed, steps, dice) for _ in range(options.kills))
        for folder in (killed, calm):
            assert start(folder, steps).wait() == 0
        assert_identical(killed, calm)
    print(f"{options.kills} kills, {in_saves} of them leaving an unfinished save: weights and metrics are identical")


if __name__ == "__main__":
    main()
