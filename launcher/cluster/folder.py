"""Making and preparing the run folder, and taking it back after bad input."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.cluster import clearance, guest, lock, naming, slurm
from gacc.launcher.config import load
from gacc.launcher.config.plugins import record_modules
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.io import log_file, run_files, run_folder, staging
from gacc.launcher.io.files import expanded, write_atomically


def top(run_dir: str | None) -> Path:
    """The run folder if it is named, else the folder that it will be made in."""
    return expanded(str(run_dir or run_folder.RUNS)).absolute()


def make(run_dir: str | None) -> Path:
    """Makes the folder that `run.dir` names, or one of this job's own under `runs/`."""
    path = top(run_dir)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if run_dir:
            return path
        job = slurm.job_id()
        return naming.new_folder(path) if job is None else naming.job_folder(path, job)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Set another run.dir.") from None


class Claim:
    """A run folder, with what it held before this job. On bad input a new one is removed, and an old one restored."""

    def __init__(self, run_dir: str | None) -> None:
        self._run_dir = run_dir
        self._path: Path | None = None
        self._new_folders: list[Path] = []
        self._before: set[Path] | None = None
        self._modules: str | None = None
        self._progress_before = 0

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GaccError) and error.status == InputError.status:
            self.undo()

    def make(self) -> Path:
        above = top(self._run_dir)
        self._new_folders = [path for path in (above, *above.parents) if not os.path.lexists(path)]
        self._path = make(self._run_dir)
        if self._path != above:
            self._new_folders.insert(0, self._path)
        return self._path

    def remember(self) -> None:
        """Notes what the folder holds. Call it with the folder locked, before anything else is written."""
        assert self._path is not None
        self._before = run_files.contents(self._path)
        self._progress_before = self._progress()
        modules = self._path / run_folder.MODULES
        if run_files.is_ours(self._path, modules):
            self._modules = modules.read_text()

    def _progress(self) -> int:
        """A number that changes once training has begun: the size of the metrics, plus the last saved step."""
        assert self._path is not None
        steps = {*map(run_folder.step_of, run_folder.checkpoints(self._path))}
        steps -= {run_folder.origin(self._path).get("step")}  # A branch's copy of its trunk's checkpoint.
        return sum(path.stat().st_size for path in self._path.glob(run_folder.METRICS)) + max(steps, default=0)

    def undo(self) -> None:
        """Takes back what gacc wrote, unless training had begun. What anything else wrote stays."""
        if self._path is None:
            return
        with contextlib.suppress(OSError, InputError):
            if self._progress() not in (0, self._progress_before):
                return
            if self._modules is not None:
                write_atomically(self._path / run_folder.MODULES, self._modules)
            if self._before is not None:
                self._remove_new_files(self._path, self._before)
            for path in self._new_folders:
                path.rmdir()

    @staticmethod
    def _remove_new_files(run: Path, before: set[Path]) -> None:
        new = run_files.contents(run) - before
        if new and run / run_folder.CONFIG not in before:  # These were made before the folder could be looked at.
            new |= {*run.glob(".life-*"), *run.glob(".command-*"), run / run_files.LOCK, run / run_files.LOCK_OWNER}
        new -= {*run.glob("checkpoints/damaged-*/*")}  # Those are old files under new names.
        for path in [path for path in new if run_files.is_ours(run, path)]:
            path.unlink()
        for folder in sorted(filter(Path.is_dir, new), reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()


def refuse_the_trunk(run_dir: str | None, named: str | None) -> None:
    """Refuses a branch of `named` that would write in the run that it comes from."""
    trunk = run_folder.named_by(expanded(named)) if named else None
    if trunk is None or not (trunk / run_folder.CONFIG).exists():
        return
    if top(run_dir).resolve().is_relative_to(trunk.resolve()):
        raise InputError(
            f"{top(run_dir)} belongs to the run of checkpoint.branch_from={named}, and a branch never writes in its "
            "trunk. Set a run.dir outside it, or resume the trunk with checkpoint.branch_from=null."
        )


@contextlib.contextmanager
def prepare(config: Config) -> Iterator[Config]:
    """Makes and locks the run folder, and yields the config that names it. An existing `config.yaml` stays."""
    refuse_the_trunk(config.run.dir, config.checkpoint.branch_from)
    # The lock is released last, so that it still holds while the claim is undone.
    with contextlib.ExitStack() as stack, Claim(config.run.dir) as claim:
        path = claim.make()
        config = config.in_folder(path)
        clearance.require(config, path)
        try:
            stack.enter_context(lock.locked(path))
            claim.remember()
            staging.clear_abandoned(path)
            run_files.begin(path)
            for file in clearance.appended_to(path):
                run_files.unshare(file)
            record_modules(path)
            if slurm.job_id():
                (path / naming.job_mark()).touch()
            if not (path / run_folder.CONFIG).exists():
                load.write(config, path / run_folder.CONFIG)
        except OSError as error:
            raise InputError(f"Cannot write in {path}: {error.strerror}. Set another run.dir.") from None
        # A script's own arguments are not gacc's to record, and may hold a secret.
        log_file.begin(path, "train()" if guest.is_guest() else shlex.join(["gacc", *sys.argv[1:]]))
        yield config
