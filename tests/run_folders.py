"""Run folders that are written without training, from a released one."""

import dataclasses
import itertools
import json
import os
import shutil
from pathlib import Path

import yaml

from gacc.launcher.checkpoint import manifest

RELEASED = Path(__file__).parent / "launcher/checkpoint/format-1"
_CLOCK = itertools.count(1_700_000_000)


def write_run(folder, keys=None, rows=None, saved=True, **progress):
    """A run of two updates that is newer than those written before it, with other keys, rows or progress."""
    folder = Path(shutil.copytree(RELEASED, folder))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for key, value in ({"run.dir": str(folder.absolute())} | (keys or {})).items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    os.utime(folder / "config.yaml", (now := next(_CLOCK), now))
    if rows is not None:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    old = manifest.read(checkpoint := folder / "checkpoints/step-2")
    new = old.model_copy(update={"progress": dataclasses.replace(old.progress, **progress)})
    (checkpoint / manifest.FILE).write_text(new.text())
    if not saved:
        shutil.rmtree(folder / "checkpoints")
    return folder


def train_rows(losses, first=1):
    return [{"kind": "train", "attempt": step, "step": step, "loss": x} for step, x in enumerate(losses, first)]


def eval_row(step, **scores):
    return {"kind": "eval", "attempt": step, "step": step, **scores}
