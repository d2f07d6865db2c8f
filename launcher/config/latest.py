"""`latest`, which stands for the newest run under `runs/` wherever a run is named."""

import os
from functools import cached_property
from pathlib import Path

from gacc.launcher.config import saved
from gacc.launcher.config.schema import TASK_SETTINGS
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder, run_search
from gacc.launcher.io.files import expanded
from gacc.launcher.io.streams import echo_stderr

LATEST = "latest"
CHECKPOINT_KEYS = ("checkpoint.init_from", "checkpoint.branch_from")
RUN_KEYS = ("run.dir", *CHECKPOINT_KEYS, *TASK_SETTINGS.asset_keys)
"""The keys that take a run folder."""


def is_latest(text: str | None) -> bool:
    """Whether `text` is `latest` or a path under it, and the working directory has nothing of that name."""
    return text is not None and text.partition("/")[0] == LATEST and not os.path.lexists(LATEST)


def argument(text: str, needs_checkpoint: bool = False) -> Path:
    """The path that a command's argument names. If that takes `latest`, a note says which run it is."""
    if not is_latest(text):
        return expanded(text)
    latest = Latest()
    path = latest.path(text, needs_checkpoint)
    for note in latest.take_notes():
        echo_stderr(f"gacc: {note}")
    return path


def checkpoint(text: str) -> Path:
    return argument(text, needs_checkpoint=True)


class Latest:
    """Finds the newest run once. A command that is run again on its own folder keeps the run that it had then."""

    def __init__(self, requeue_mark: str | None = None) -> None:
        self._mark = requeue_mark
        self._newest: Path | None = None
        self._folder: str | None = None
        self._is_sweep = False
        self._is_shown: dict[str, bool] = {}

    def take_notes(self) -> list[str]:
        """What the user has yet to be told."""
        notes = [note for note, is_shown in self._is_shown.items() if not is_shown]
        self._is_shown |= dict.fromkeys(notes, True)
        return notes

    def exists(self) -> bool:
        return bool(self._runs)

    def note_new_folder(self) -> None:
        if self.exists():
            self._note(
                f"run.dir={LATEST} with a task of its own makes a folder called {LATEST}. "
                f"Until there is one, `gacc train run.dir={LATEST}` without the recipe resumes the newest run."
            )

    def own(self, run_dir: str | None, is_sweep: bool) -> None:
        """Notes the command's own folder, so that `checkpoint.init_from=latest` never means that folder."""
        self._folder = run_dir
        self._is_sweep = is_sweep

    def run_dir(self, text: str) -> str:
        """The path for `run.dir`."""
        before = self._before_requeue()
        if self._newest is None and before:
            self._newest = before[0]
            self._note(f"{LATEST} is {before[0]}, as it was before this job was requeued")
        return str(self.path(text).absolute())

    def source(self, key: str, text: str) -> str:
        """The path for a key that a run takes something from."""
        for run in self._own_runs():
            before = _saved_path(run, key)
            if before is None:
                continue
            inner = Path(text).relative_to(LATEST)
            if inner.parts and not before.endswith(f"/{inner}"):  # The same run, but another of its checkpoints.
                source_run = run_folder.run_of(Path(before)) or Path(before)
                before = str(source_run / inner)
            self._note(f"{key}={text} is {before}, which {self._folder or run} started with")
            return before
        return str(self.path(text, needs_checkpoint=key in CHECKPOINT_KEYS).absolute())

    def config(self, text: str, trains: bool) -> Path:
        """The file for `--from`."""
        own = self._own_runs() if trains and not self._is_sweep else []
        if own:
            self._note(f"--from {text} is the config that {own[0]} started with")
            return run_folder.config_of(own[0])
        path = self.path(text)
        return run_folder.config_of(path) if path.is_dir() else path

    def path(self, text: str, needs_checkpoint: bool = False) -> Path:
        """`text` with the newest run's folder in place of `latest`."""
        if self._newest is None:
            self._newest = self._choose()
        run = self._newest
        if needs_checkpoint and not run_folder.checkpoints(run):
            raise InputError(
                f"{LATEST} is {run}, which has no checkpoint. Wait until it saves, or name another run: "
                "`gacc runs` lists them."
            )
        return run / Path(text).relative_to(LATEST)

    def _choose(self) -> Path:
        """The newest run that is neither damaged nor the command's own."""
        own = {os.path.realpath(run) for run in self._own_runs()}
        damaged = []
        for run in self._runs:
            try:
                saved.read(run)
            except InputError as error:
                damaged.append(f"{run} ({error})")
                continue
            if os.path.realpath(run) not in own:
                passed_over = f", not the damaged {', '.join(damaged)}" if damaged else ""
                self._note(f"{LATEST} is {run}{passed_over}")
                return run
        other = "other " if own else ""
        sound = "sound " if damaged else ""
        raise InputError(
            f"{LATEST} stands for the newest run in {Path(run_folder.RUNS).absolute()}, and there is no "
            f"{other}{sound}run there. Name a run's folder, or train one first."
        )

    def _own_runs(self) -> list[Path]:
        """The runs that the command has made already."""
        if self._folder is None:
            return self._before_requeue()
        folder = expanded(self._folder)
        return [run for run in run_search.find(folder) if run == folder or (self._is_sweep and run.parent == folder)]

    def _before_requeue(self) -> list[Path]:
        return [run for run in self._runs if os.path.lexists(run / self._mark)] if self._mark else []

    @cached_property
    def _runs(self) -> list[Path]:
        return run_search.find(Path(run_folder.RUNS))

    def _note(self, note: str) -> None:
        self._is_shown.setdefault(note, False)


def _saved_path(run: Path, key: str) -> str | None:
    """The absolute path that a key has in a run's saved config, if it has one."""
    try:
        value = saved.value(saved.read(run), key)
    except InputError:
        return None
    return value if isinstance(value, str) and Path(value).is_absolute() else None
