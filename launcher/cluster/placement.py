"""Where a rank stands in its job, before it has joined the others."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gacc.launcher.errors import InputError


class Address(NamedTuple):
    """A store that is already open, and the part of it that these ranks use."""

    host: str
    port: int
    prefix: str


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = 1
    """The ranks on this machine; None if they have yet to find out."""
    store: Path | Address | None = None
    """Where the ranks meet; on one machine a new file will do. None: `MASTER_ADDR` and `MASTER_PORT`."""

    def with_store(self, file: Path) -> "Placement":
        """This placement with `file` as its store, unless it has one."""
        return self if self.store else replace(self, store=file)


def is_inherited() -> bool:
    """Whether another launcher made this process a rank. A container's hook only copies srun's own numbers."""
    env = os.environ
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        return False
    of_srun = env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS")
    return "LOCAL_WORLD_SIZE" in env or (env["RANK"], env["WORLD_SIZE"]) != of_srun


def inherited_placement() -> Placement | None:
    """This process's place, if torchrun or the like started it."""
    env = os.environ
    if not is_inherited():
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    values = [env.get(name, env["WORLD_SIZE"]) for name in names]
    fix = "Start the ranks with torchrun, or unset RANK, WORLD_SIZE and LOCAL_RANK."
    if not all(value.isdecimal() for value in values) or int(values[0]) >= int(values[1]):
        shown = " ".join(f"{name}={value}" for name, value in zip(names, values, strict=True))
        raise InputError(f"The environment does not describe a rank: {shown}. {fix}")
    rank, size, local_rank, local_size = map(int, values)
    if size > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise InputError(f"WORLD_SIZE is {size}, but MASTER_ADDR or MASTER_PORT is not set. {fix}")
    is_local_size_known = "LOCAL_WORLD_SIZE" in env or size == 1
    return Placement(rank, size, local_rank, local_size if is_local_size_known else None)
