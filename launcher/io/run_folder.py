"""Where a run folder keeps its config and checkpoints."""

import json
import os
import re
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError

CONFIG = "config.yaml"
MODULES = "modules.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
LOG = "logs/gacc.log"
BASE = "base"
REFERENCE = "reference"
BRANCH = "branch.json"
REFIT = "refit.json"
RUNS = "runs"
"""The folder in the working directory that new runs are made in."""


def checkpoints(run: Path) -> list[Path]:
    """A run's whole checkpoints, newest first."""
    found = [path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def config_of(run: Path) -> Path:
    """A run's config. Until a submitted job has started, that is the one which `gacc submit` froze."""
    own = run / CONFIG
    if os.path.lexists(own):
        return own
    return max(run.glob(f"slurm/*/{CONFIG}"), default=own)


def modules(run: Path) -> list[Path]:
    """The working directory and the config folders that a run had. Empty if that cannot be read."""
    try:
        return list(map(Path, json.loads((run / MODULES).read_bytes())))
    except (OSError, ValueError, TypeError):
        return []


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def origin(run: Path) -> dict[str, Any]:
    """Where a branch came from: `branch_from` as it was typed, the `checkpoint` and its `step`. Empty for no branch."""
    try:
        found = json.loads((run / BRANCH).read_bytes())
        return {name: found[name] for name in ("branch_from", "checkpoint", "step")}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{run / BRANCH} cannot be read. Restore it, or remove it and set checkpoint.branch_from=null."
        ) from None


def named_by(path: Path) -> Path | None:
    """The run folder that `path` is, or is a checkpoint of."""
    return path if checkpoints(path) else run_of(path)


def run_of(checkpoint: Path) -> Path | None:
    """The run folder of a checkpoint, or None if it was copied out. Either it or `checkpoints/` may be a link."""
    for path in (checkpoint.absolute(), checkpoint.resolve()):
        if path.parent.name == "checkpoints":
            return path.parent.parent
    return None
