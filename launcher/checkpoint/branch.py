"""Starting a run folder from another run's checkpoint.

The branch gets its own copy of the checkpoint, and of what the trunk keeps beside it, such as the tokenizer. It then
goes on like any resumed run, whatever becomes of the trunk.
"""

import json
import os
import shutil
from pathlib import Path

from gacc.launcher.checkpoint import directory, manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.config.schema import TASK_SETTINGS
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import write_atomically

KEY = "checkpoint.branch_from"
_ASSETS = (*TASK_SETTINGS.assets, run_folder.BASE)


def start(named: str, run: Path, world: World) -> Reader:
    """Copies the checkpoint that `named` means into `run`, and returns the trunk's. The ranks share the work."""
    trunk = directory.open_path(Path(named), f"{KEY}=", world)
    step = trunk.manifest.progress.step
    if taken := world.broadcast_object(_in_the_way(run)):
        raise InputError(f"A branch keeps its trunk's {taken} in run.dir, and {run / taken} exists. Set a new run.dir.")
    draft, fault = directory.partial(run, step), None
    try:
        if world.rank == 0:
            origin = {"branch_from": named, "checkpoint": str(trunk.folder.resolve()), "step": step}
            write_atomically(run / run_folder.BRANCH, json.dumps(origin, indent=2) + "\n")
            _copy_assets(run_folder.run_of(trunk.folder), run)
            _copy(trunk.folder / manifest.FILE, draft / manifest.FILE)
        for part in trunk.manifest.parts[world.rank :: world.size]:
            _copy(trunk.folder / part.file, draft / part.file)
    except OSError as error:
        fault = f"{error.filename or draft}: {error.strerror}"
    if fault := next(filter(None, world.gather(fault)), None):
        raise InputError(f"{KEY}={named} cannot be copied into {run} ({fault}). Make room, or try again.")
    if world.rank == 0:
        directory.publish(draft, step)
    world.gather(None)
    return trunk


def require_origin(named: str, run: Path) -> None:
    """Refuses a run folder that has checkpoints, unless it is the branch that `named` asks for."""
    origin = run_folder.origin(run)
    checkpoint = Path(origin.get("checkpoint", ""))
    is_same = named == origin.get("branch_from") or Path(named).resolve() in (checkpoint, run_folder.run_of(checkpoint))
    if not (origin and is_same):
        holds = f"a branch of {checkpoint}" if origin else "a run of its own"
        raise InputError(
            f"{KEY}={named} starts a new run, and run.dir={run} holds {holds}. "
            f"Set another run.dir, or resume this one with {KEY}=null."
        )


def _in_the_way(run: Path) -> str | None:
    """What the branch would overwrite. In one whose start was cut off, those names are its own copies."""
    return None if run_folder.origin(run) else next((name for name in _ASSETS if os.path.lexists(run / name)), None)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    directory.sync(shutil.copyfile(source, target))


def _copy_assets(trunk: Path | None, run: Path) -> None:
    for name in _ASSETS:
        run_folder.remove(run / name)
        if trunk is not None:
            for path in filter(Path.is_file, (trunk / name, *(trunk / name).rglob("*"))):
                _copy(path, run / path.relative_to(trunk))
