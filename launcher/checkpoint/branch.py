"""Starting a run folder from another run's checkpoint.

The branch gets its own copy of the checkpoint, and of what the trunk keeps beside it, such as the tokenizer. It then
goes on like any resumed run, whatever becomes of the trunk.
"""

import json
import shutil
from pathlib import Path

from gacc.launcher.checkpoint import directory, manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.config.schema import TASK_SETTINGS
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder
from gacc.launcher.io.files import write_atomically

KEY = "checkpoint.branch_from"


def start(named: str, run: Path, world: World) -> Reader:
    """Copies the checkpoint that `named` means into `run`, and returns the trunk's. The ranks share the work."""
    trunk = directory.open_path(Path(named), f"{KEY}=", world)
    step = trunk.manifest.progress.step
    draft = directory.partial(run, step)
    fault = None
    refusal = None
    try:
        if world.rank == 0:
            origin = {"branch_from": named, "checkpoint": str(trunk.folder.resolve()), "step": step}
            write_atomically(run / run_folder.BRANCH, json.dumps(origin, indent=2) + "\n")
            _copy_assets(trunk, run)
            _copy(trunk.folder / manifest.FILE, draft / manifest.FILE)
        for part in trunk.manifest.parts[world.rank :: world.size]:
            _copy(trunk.folder / part.file, draft / part.file)
    except OSError as error:
        fault = f"{error.filename or draft}: {error.strerror}"
    except InputError as error:
        refusal = error
    refusal = world.broadcast_object(refusal)
    if refusal is not None:
        raise refusal
    fault = directory.first_fault(world, fault)
    if fault is not None:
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


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    directory.sync(shutil.copyfile(source, target))


def _copy_assets(reader: Reader, run: Path) -> None:
    """Copies what the trunk keeps beside its checkpoints, in place of the copies from a start that was cut off."""
    trunk = run_folder.run_of(reader.folder)
    names = list(TASK_SETTINGS.assets)
    if "reference" in reader.manifest.states:
        names.append(run_folder.REFERENCE)
    lora = reader.manifest.lora
    if lora is not None and lora.base_is_kept:
        names.append(run_folder.BASE)
    for name in names:
        with run_files.adding(run, replaced=name) as draft:
            if trunk is not None:
                for path in filter(Path.is_file, (trunk / name, *(trunk / name).rglob("*"))):
                    _copy(path, draft / path.relative_to(trunk))
