"""The `checkpoints/` folder. Only a whole, synced checkpoint ever has the name `step-N`."""

import contextlib
import errno
import logging
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

from gacc.launcher.checkpoint import manifest as manifests
from gacc.launcher.checkpoint import parts
from gacc.launcher.checkpoint.manifest import Damaged, Manifest
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config.schema import Eval
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder
from gacc.launcher.io.files import atomic_path

log = logging.getLogger(__name__)

_MAX_OPENINGS = 4096
"""The most ranks x parts for which each rank opens every part at once. More would burden a shared file system."""


def partial(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"partial-{step}"


def _whole(run: Path, step: int) -> Path:
    """The folder of a checkpoint that is to be changed. A link may lead into another run, so it is refused."""
    folder = run / "checkpoints" / f"step-{step}"
    if folder.is_symlink():
        raise OSError(errno.EPERM, f"{folder} is a link, which gacc does not write through")
    return folder


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(run: Path, manifest: Manifest) -> None:
    """Makes a checkpoint whole, once its parts are on disk. The metrics are synced first: a resume trusts them."""
    folder = partial(run, manifest.progress.step)
    if run_files.is_ours(run, _whole(run, manifest.progress.step) / manifests.FILE):
        _replace(run, manifest)
        return
    (folder / manifests.FILE).write_text(manifest.text(), encoding="utf-8")
    for path in (*run.glob(run_folder.METRICS), folder / manifests.FILE):
        sync(path)
    publish(folder, manifest.progress.step)


def _replace(run: Path, manifest: Manifest) -> None:
    """Saves a step again. The new parts join the old under other names, and the manifest then switches to them."""
    draft = partial(run, manifest.progress.step)
    folder = _whole(run, manifest.progress.step)
    for part in manifest.parts:
        source = draft / part.file
        part.file = f"{source.stem}-{part.sha256[:16]}{source.suffix}"
        source.replace(folder / part.file)
    sync(folder)
    _rewrite_manifest(run, folder, manifest)
    sync(folder)
    for path in {*folder.glob("part-*")} - {folder / part.file for part in manifest.parts}:
        if run_files.is_ours(run, path):
            path.unlink()
    discard(run, draft)


def _rewrite_manifest(run: Path, folder: Path, manifest: Manifest) -> None:
    with atomic_path(folder / manifests.FILE) as draft:
        draft.write_text(manifest.text(), encoding="utf-8")
        for path in (*run.glob(run_folder.METRICS), draft):
            sync(path)


def publish(folder: Path, step: int) -> None:
    """Gives a partial checkpoint, whose files are synced, its final name."""
    sync(folder)
    folder.rename(folder.with_name(f"step-{step}"))
    sync(folder.parent)
    sync(folder.parent.parent)


def amend(run: Path, progress: Progress, states: dict[str, Any], sections: dict[str, Any]) -> None:
    """Adds to a whole checkpoint what has happened at its step since: an evaluation, or a stop.

    `sections` are the sections of the config that the evaluation or the stop followed.
    """
    folder = _whole(run, progress.step)
    saved = manifests.read(folder)
    newer = {"progress": progress, "states": saved.states | states, "config": saved.config | sections}
    _rewrite_manifest(run, folder, saved.model_copy(update=newer))


def best(run: Path, settings: Eval, scored_from: int) -> tuple[Path, float] | None:
    """The checkpoint with the best `eval.metric` since step `scored_from`, the earliest of equals, and that value."""
    scores = {}
    for path in reversed(run_folder.checkpoints(run)):
        with contextlib.suppress(Damaged):
            value = manifests.read(path).scores.get(settings.metric)
            if value is not None and settings.cost(value) < math.inf and run_folder.step_of(path) >= scored_from:
                scores[path] = value
    return min(scores.items(), key=lambda each: settings.cost(each[1]), default=None)


def prune(run: Path, keep: int | None, spared: Path | None) -> None:
    """Removes all but the newest `keep` checkpoints and `spared`. One that holds a user's file stays too."""
    if not keep:
        return
    for path in run_folder.checkpoints(run)[keep:]:
        if path != spared and run_files.holds_only_ours(run, path):
            doomed = path.rename(path.with_name(f"partial-old-{path.name}"))  # A kill must not leave half a `step-N`.
            shutil.rmtree(doomed)


def discard(run: Path, unfinished: Path) -> None:
    """Removes a folder that a save or a removal left, unless it holds a user's file."""
    if run_files.holds_only_ours(run, unfinished):
        shutil.rmtree(unfinished)


def tidy(run: Path, resumed: Path | None) -> None:
    """Clears away unfinished saves, and sets aside the damaged checkpoints that are newer than `resumed`."""
    for path in run.glob("checkpoints/partial-*"):
        discard(run, path)
    if resumed is None:
        return
    checkpoints = run_folder.checkpoints(run)
    for path in checkpoints[: checkpoints.index(resumed)]:
        path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))


def first_fault(world: World, own: str | None) -> str | None:
    """The fault of the lowest rank that has one. Every rank calls this."""
    return next(filter(None, world.gather(own)), None)


def newest_intact(candidates: list[Path], world: World) -> parts.Reader:
    """Opens the first candidate that passes its checksums. The ranks share the work, and all choose the same."""
    faults: list[str] = []
    for folder in candidates:
        fault = None
        manifest = None
        try:
            manifest = manifests.read(folder)
            for part in manifest.parts[world.rank :: world.size]:
                parts.verify(folder, part)
        except Damaged as error:
            fault = str(error)
        fault = first_fault(world, fault)
        if fault is None and manifest is not None:
            for passed_over in faults:
                log.warning("%s. Using %s instead.", passed_over, folder.name)
            return parts.Reader(folder, manifest)
        faults.append(f"{folder} is damaged: {fault}")
    raise InputError(f"No checkpoint is sound. {'. '.join(faults)}. Restore one, or start anew in another run.dir.")


def _named_by(path: Path) -> list[Path]:
    return [path] if (path / manifests.FILE).exists() else run_folder.checkpoints(path)


def newest_manifest(*paths: str | None) -> Manifest | None:
    """The newest readable manifest in the first checkpoint or run folder that has one. No part is checked."""
    for path in filter(None, paths):
        for folder in _named_by(Path(path)):
            with contextlib.suppress(Damaged):
                return manifests.read(folder)
    return None


def open_path(path: Path, what: str, world: World) -> parts.Reader:
    """Opens the checkpoint at `path`, or the newest intact one of the run folder there."""
    candidates = world.broadcast_object(_named_by(path))
    if not candidates:
        problem = "holds no checkpoint" if path.is_dir() else "is not a folder"
        raise InputError(f"{what}{path} {problem}. Name a run folder, or one of its checkpoints/step-N.")
    reader = newest_intact(candidates, world)
    if world.size * len(reader.manifest.parts) <= _MAX_OPENINGS:
        reader.hold()
    return reader
