"""`from gacc.launcher import train`: `gacc train` for scripts and notebooks."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.version import VersionBase

from gacc.launcher.cluster import guest, signals
from gacc.launcher.cluster.failure import Failure, RankFailed, where_logged
from gacc.launcher.commands import flags
from gacc.launcher.commands.train import refuse_slurm_keys
from gacc.launcher.config import given, keys
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.layers import FOR_EVERY_TASK
from gacc.launcher.config.load import flatten, to_dict
from gacc.launcher.config.nodes import Slot
from gacc.launcher.config.overrides import key_of
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import Answered, InputError, Interrupted
from gacc.launcher.io import log_file
from gacc.launcher.io.streams import log_to_stderr, unwatched, watched
from gacc.launcher.io.text import first_line
from gacc.launcher.model import borrowed
from gacc.launcher.report.records import Outcome
from gacc.launcher.training import run
from gacc.launcher.training.launch import launch_training


def train(overrides: Sequence[str] = (), task: Any = None) -> Outcome:
    """Trains as `gacc train` does with these words, and returns the run's `folder`, `step`, `loss` and `scores`.

    `task` is an object that takes the place of the config's. Bad input raises `InputError`. A run that a signal stops
    is saved, and raises `Interrupted`, or `KeyboardInterrupt` after Ctrl-C.
    """
    if isinstance(overrides, str) or not all(isinstance(word, str) for word in overrides):
        raise InputError('train() takes a list of texts, as in train(["+recipe=bert", "train.steps=5"]).')
    if isinstance(task, type):
        raise InputError(f"train() takes a task object, and got its class. Write task={task.__name__}(...).")
    with guest.restoring(), _own_hydra(), signals.caught(), watched(), _logged():
        log_to_stderr()
        config, typed = _compose(list(overrides), task)
        try:
            outcome = launch_training(config, typed, work=_Work(config, task))
        except RankFailed as error:
            if error.status == InputError.status:
                raise InputError(str(error)) from None
            raise
        if outcome.finished:
            return outcome
        message = f"A signal stopped the run after update {outcome.step}. Resume it with run.dir={outcome.folder}"
        if signals.interrupted():
            raise KeyboardInterrupt(message)
        raise Interrupted(message)


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    """Keeps the run's log. An error, which the caller may never print, goes in too."""
    with log_file.recording():
        try:
            yield
        except Exception as error:
            failure = Failure.of(error)
            log_file.add(f"gacc: error: {failure.message}")
            if note := where_logged(failure):
                error.add_note(note)
            raise


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Lets a caller that is a Hydra application itself keep its config and its search path."""
    kinds: tuple[type, ...] = GlobalHydra, HydraConfig, VersionBase
    theirs = {kind: Singleton._instances.pop(kind) for kind in kinds if kind in Singleton._instances}
    try:
        yield
    finally:
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(theirs)


def _compose(words: list[str], task: Any) -> tuple[Config, set[str]]:
    """The config, and the keys that `words` set."""
    try:
        args, composer = flags.ConfigParser("train", "").read(words)
    except Answered:
        raise InputError("That flag only prints an answer, so train() has no run to return.") from None
    typed = set(map(key_of, args.overrides))
    refuse_slurm_keys(typed)
    if args.multirun:
        raise InputError("train() makes one run. Leave -m out, and call it in a loop.")
    lines = list(args.overrides)
    if task is not None:
        _refuse_task_keys(typed)
        if not _names_a_task(composer, lines):  # A recipe's or a saved run's other keys apply, so that is kept.
            lines.append(f"task.{keys.TARGET}={given.TARGET}")
    config = composer.validate(composer.compose(lines))
    flags.print_notes(composer)
    if task is not None:
        slot = Slot.model_validate({keys.TARGET: given.TARGET, "name": type(task).__name__})
        config = config.override({"task": slot})
    return config, typed


def _refuse_task_keys(typed: set[str]) -> None:
    for key in sorted(typed):
        if key.split(".")[0] in ("task", "model", "data") and key not in FOR_EVERY_TASK:
            raise InputError(f"{key} is set, but the task is an object that has been built. Leave the key out.")


def _names_a_task(composer: Composer, lines: list[str]) -> bool:
    try:
        return "task" in composer.compose(lines)
    except InputError:
        return False


def _targets_in_main(config: Config) -> dict[str, Any]:
    """The classes and functions of the user's script that the config's `_target_`s name."""
    main = sys.modules["__main__"]
    found = {}
    for key, target in flatten(to_dict(config)).items():
        if key.endswith(keys.TARGET) and str(target).startswith("__main__."):
            name = target.split(".")[1]
            if hasattr(main, name):
                found[name] = getattr(main, name)
    return found


class _Work:
    """A rank's work. A rank in another process gets a copy of the task, and of what `_target_`s name in `__main__`."""

    def __init__(self, config: Config, task: Any) -> None:
        self._objects: Any = task, _targets_in_main(config)
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        try:
            # A task may hold a standard stream, which can be sent only under its name in `sys`.
            with contextlib.redirect_stdout(unwatched(sys.stdout)), contextlib.redirect_stderr(unwatched(sys.stderr)):
                return vars(self) | {"_objects": cloudpickle.dumps(self._objects)}
        except Exception as error:
            raise InputError(
                f"The task cannot be sent to the ranks' processes: {first_line(error)}. Open files and start "
                "generators in its methods, not in its constructor."
            ) from None

    def __call__(self, config: Config, world: World) -> Outcome:
        is_callers = os.getpid() == self._process
        task, named = self._objects if is_callers else cloudpickle.loads(self._objects)
        vars(sys.modules["__main__"]).update(named)
        token = given.current.set(task)
        try:
            with borrowed.returning() if is_callers else contextlib.nullcontext():
                return run.train(config, world)
        finally:
            given.current.reset(token)
