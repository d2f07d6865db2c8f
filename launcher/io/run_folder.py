"""Where a run folder keeps its config and checkpoints."""

import re
from pathlib import Path

CONFIG = "config.yaml"
MODULES = "modules.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
BASE = "base"


def checkpoints(run: Path) -> list[Path]:
    """A run's whole checkpoints, newest first."""
    found = [path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def run_of(checkpoint: Path) -> Path | None:
    """The run folder of a checkpoint, or None if it was copied out. Either it or `checkpoints/` may be a link."""
    for path in (checkpoint.absolute(), checkpoint.resolve()):
        if path.parent.name == "checkpoints":
            return path.parent.parent
    return None
