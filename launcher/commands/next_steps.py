"""The commands that the last lines of `gacc train` give. Each is one line, quoted for a shell."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from gacc.launcher.cluster import slurm
from gacc.launcher.cluster.failure import Failure
from gacc.launcher.cluster.placement import is_inherited
from gacc.launcher.config.overrides import key_of
from gacc.launcher.config.source import escape
from gacc.launcher.errors import InputError
from gacc.launcher.io import log_file, run_folder
from gacc.launcher.io.files import as_typed, expanded
from gacc.launcher.report.records import Outcome


def after(outcome: Outcome) -> str:
    """What to do with a run that has ended or has been stopped."""
    assert outcome.folder is not None
    if not outcome.finished:
        return to_resume(outcome.folder)
    run = shlex.quote(as_typed(outcome.folder))
    best = " --best" if "best" in outcome.offers else ""
    commands = []
    if "chat" in outcome.offers:
        commands.append(f"gacc chat {run}{best}")
    elif "generate" in outcome.offers:
        commands.append(f'gacc generate {run}{best} --prompt "Once upon a time"')
    commands.append(f"gacc export {run} {free_name('exports', outcome.folder)}{best}")
    if "adapter" in outcome.offers:
        commands.append(f"gacc export {run} {free_name('adapters', outcome.folder)}{best} --adapter")
    return "\n  ".join(["Next:", *commands])


def to_resume(folder: Path, argv: Sequence[str] = ()) -> str:
    """`argv` has the words of a command line whose settings the folder does not hold."""
    words = [shlex.quote(word) for word in argv if key_of(word) != "run.dir"]
    words.append(f"run.dir={shlex.quote(_as_value(as_typed(folder)))}")
    is_submitted = slurm.INTERRUPTED in os.environ and not argv
    title = "To resume"
    if is_inherited():
        title += ", under torchrun as before"
    elif slurm.step() is not None and not is_submitted:
        title += ", under srun as before"
    if slurm.job_id() is not None:
        title += ", unless SLURM requeues the job"
    return f"{title}:\n  gacc {'submit' if is_submitted else 'train'} {' '.join(words)}"


class AfterFailure:
    """Says how to resume a run that fails and has a checkpoint. Make it before the run starts."""

    def __init__(self, run_dir: str | None, argv: Sequence[str]) -> None:
        self._argv = argv
        self._config_before = _config_version(expanded(run_dir)) if run_dir else None

    def __call__(self, failure: Failure) -> str:
        folder = log_file.run()
        if folder is None or not run_folder.checkpoints(folder):
            return ""
        if _config_version(folder) != self._config_before:
            return to_resume(folder)
        # The start ended before it saved its config, so only the command line has its changes.
        return "" if failure.status == InputError.status else to_resume(folder, self._argv)


def _config_version(folder: Path) -> tuple[int, int] | None:
    try:
        found = (folder / run_folder.CONFIG).stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


def _as_value(path: str) -> str:
    """A path as an override's value."""
    if re.fullmatch(r"[\w./-]+( [\w./-]+)*", path) and path != "null":
        return path
    return QuotedString(text=escape(path), quote=Quote.double).with_quotes()  # The shell's quotes are single.


def free_name(parent: str, run: Path) -> str:
    """A folder that does not exist yet, so that no earlier export is replaced."""
    name = f"{parent}/{run.resolve().name}"
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    return shlex.quote(next(itertools.filterfalse(os.path.lexists, names)))
