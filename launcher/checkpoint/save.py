"""Saving in the background. Training pauses to copy this rank's share, and to write what the copy has no room for."""

import contextlib
import functools
import logging
import threading
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from gacc.launcher.checkpoint import directory, parts, staging, user_state
from gacc.launcher.checkpoint.manifest import Damaged, Manifest, Part
from gacc.launcher.checkpoint.state import TrainState
from gacc.launcher.cluster import machine
from gacc.launcher.config.schema import Checkpoint, Eval
from gacc.launcher.errors import GaccError

log = logging.getLogger(__name__)

_TIMEOUT = timedelta(days=7)
"""How long a rank waits for a slower writer. The watchdog ends a job whose writer stands still."""

Written = tuple[Manifest, Part | str]
"""What a rank knows of the checkpoint, and its part, or why there is none."""


class Saver:
    def __init__(self, state: TrainState, run: Path, settings: Checkpoint, scoring: Eval) -> None:
        self._state = state
        self._run = run
        self._settings = settings
        self._scoring = scoring
        # The writing thread needs a group of its own: its collectives fall between the main thread's at random.
        world = state.mesh.world
        group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT) if world.size > 1 else None
        self._world = replace(world, host=group)
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._crash: Exception | None = None
        state.contents()  # A model that cannot be saved is refused now, not at the end of the run.

    @functools.cached_property
    def _limit(self) -> int:
        """The most bytes that a save copies. It is fixed at the first save, whose copy then stays pinned."""
        return staging.limit(self._settings, self._world.device.type, self._spare_host_memory)

    def _spare_host_memory(self) -> float:
        """This rank's part of the node's memory, less what it has offloaded."""
        offloaded = self._state.offloaded_bytes
        if self._state.config["offload"]["activations"]:  # Only the updates so far show how much those take.
            offloaded = max(offloaded, psutil.Process().memory_info().rss)
        return max(machine.usable_memory() / self._world.local_size - offloaded, 0)

    def start(self) -> None:
        """Starts a save, and returns once the state may change again. Every rank calls this at the same point."""
        self.wait()
        self._state.synchronize()
        own = self._state.contents()
        contents = parts.Contents.of(dict(self._state.values(own)), self._limit, self._world.device)
        self._thread = threading.Thread(target=self._save, args=(self._state.manifest(own), contents), daemon=True)
        self._thread.start()
        contents.values.wait()
        self._state.mesh.world.gather(None)  # Ranks write at different speeds, and this wait has no short time-out.

    def amend(self) -> None:
        """Gives this step's checkpoint the progress and the callbacks' state as they are now. Every rank calls this."""
        progress = self._state.progress
        callbacks = user_state.of_callbacks(self._state.callbacks)
        states = {"callbacks": callbacks} if callbacks else {}
        sections = {name: self._state.config[name] for name in ("eval", "callbacks")}
        if not self.failed() and self._world.rank == 0:
            try:
                directory.amend(self._run, progress, states, sections)
                self._prune(progress.scored_from)
            except (OSError, Damaged) as error:
                log.warning("The checkpoint of step %d was not given its scores: %s", progress.step, error)

    def finish(self) -> None:
        """Waits for the last save, and raises if it failed."""
        self.wait()
        if self._failure is not None:
            raise GaccError(self._failure)

    def failed(self) -> bool:
        self.wait()
        return self._failure is not None

    def wait(self) -> None:
        """Waits for the save that is under way, whether or not it succeeds."""
        if self._thread is not None:
            self._thread.join()
        if self._crash is not None:
            raise self._crash

    def _save(self, manifest: Manifest, contents: parts.Contents) -> None:
        try:
            written = self._world.collect((manifest, self._write(manifest.progress.step, contents)))
            failure = self._commit(manifest, written) if self._world.rank == 0 else None
            self._failure = self._world.broadcast_object(failure)
        except Exception as error:
            self._crash = error

    def _write(self, step: int, contents: parts.Contents) -> Part | str:
        try:
            folder = directory.partial(self._run, step)
            folder.mkdir(parents=True, exist_ok=True)
            return parts.write(folder / f"part-{self._world.rank:05d}.safetensors", contents)
        except OSError as error:
            return f"rank {self._world.rank}: {error.strerror}"
        finally:
            contents.values.close()

    def _commit(self, manifest: Manifest, written: list[Written]) -> str | None:
        """Completes the checkpoint, and prunes. Returns what went wrong, if anything."""
        step = manifest.progress.step
        fault = self._join(manifest, written)
        if fault is not None:
            with contextlib.suppress(OSError):
                directory.discard(self._run, directory.partial(self._run, step))
            message = f"The checkpoint of step {step} was not saved in {self._run} ({fault}). Earlier ones are intact."
            log.warning(message)
            return message
        try:
            self._prune(manifest.progress.scored_from)
        except OSError as error:
            log.warning("An old checkpoint could not be removed: %s", error)
        return None

    def _join(self, manifest: Manifest, written: list[Written]) -> str | None:
        """Joins the ranks' parts into a checkpoint. Returns the first fault, if there is one."""
        draft = directory.partial(self._run, manifest.progress.step)
        for theirs, part in written:
            if isinstance(part, str):
                return part
            if not (draft / part.file).exists():
                return f"rank 0 cannot see {part.file}; run.dir must be shared by all the machines"
            manifest.tensors |= theirs.tensors
            manifest.aliases |= theirs.aliases
            manifest.parts.append(part)
        try:
            directory.commit(self._run, manifest)
        except OSError as error:
            return f"rank 0: {error.strerror}"
        return None

    def _prune(self, scored_from: int) -> None:
        best = directory.best(self._run, self._scoring, scored_from) if self._settings.keep_best else None
        spared = None if best is None else best[0]
        directory.prune(self._run, self._settings.keep, spared)
