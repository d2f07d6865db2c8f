"""`refit.json`: the speed settings that `launch.refit` has changed in a run, and those that it has ruled out."""

import hashlib
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from gacc.launcher.cluster.setback import Effect, Memory, Phase
from gacc.launcher.config import checks, load, unset
from gacc.launcher.config.savings import Setting
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder
from gacc.launcher.io.files import write_atomically


def effect_of(setting: Setting) -> Effect:
    if any(key.startswith(("accumulation.", "parallel.context", "parallel.tensor")) for key in setting):
        return "split"
    if "activation_checkpointing" in setting or "offload.activations" in setting:
        return "recomputing"
    return "storage"


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Change(_Model):
    """One step to a thriftier layout."""

    setting: Setting
    memory: Memory
    phase: Phase
    """With `memory`, the shortage that it is to mend."""
    is_tested: bool = False
    """Whether a trial has shown that it leaves the task's result as it is."""
    is_kept: bool = False
    """Whether the run has made an update with it. Only then is it written in `config.yaml`."""


class Refusal(_Model):
    setting: Setting
    why: str


class Record(_Model):
    changes: list[Change] = []
    before: dict[str, Any] = {}
    """What each changed key was at first."""
    refused: list[Refusal] = []
    barred: dict[Effect, str] = {}
    """The effects that would change this task's result, each with the reason."""
    has_started: bool = False
    """Whether the ranks that are now being replaced had logged their `on_start`."""
    job: str = ""
    """A digest of the settings that decide which changes are safe."""

    @classmethod
    def read(cls, config: Config) -> "Record":
        """The record in the run's folder. A folder with no checkpoint may hold that of another task, which is void."""
        path = _path(config)
        tree = load.to_dict(config)
        sections = [tree[name] for name in ("task", "lora", "batch", "clip")]
        empty = cls(job=hashlib.sha256(ascii(sections).encode()).hexdigest())
        if not run_files.is_ours(path.parent, path):
            return empty
        try:
            record = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            return empty
        return record if record.job == empty.job or run_folder.checkpoints(path.parent) else empty

    def write(self, config: Config) -> None:
        path = _path(config)
        run_files.require_free(path.parent, [path])
        try:
            write_atomically(path, self.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Make room, or move the run.") from None

    def add(self, change: Change, config: Config) -> None:
        self.before = {key: attrgetter(key)(config) for key in change.setting} | self.before
        self.changes.append(change)

    def kept(self) -> "Record":
        """This record without the changes that have yet to make an update."""
        return self.model_copy(update={"changes": [change for change in self.changes if change.is_kept]})

    def values(self, config: Config, ranks: int) -> dict[str, Any]:
        """The value that each key which was ever changed is now to have, unless the user has set it."""
        values = {key: value for key, value in self.before.items() if not unset.is_set(config, key)}
        for change in self.in_force(config, ranks):
            values |= change.setting
        return values

    def in_force(self, config: Config, ranks: int) -> Iterator[Change]:
        """The changes that go with `config`. A resume may set their keys, or others that exclude them."""
        config = unset.choose(config, {key: old for key, old in self.before.items() if not unset.is_set(config, key)})
        for change in self.changes:
            if is_allowed(change.setting, config, ranks):
                config = unset.choose(config, change.setting)
                yield change


def merged(changes: Iterable[Change]) -> Setting:
    return {key: value for change in changes for key, value in change.setting.items()}


def is_allowed(setting: Setting, config: Config, ranks: int) -> bool:
    """Whether a setting goes with the user's keys, and gives a valid config."""
    if any(unset.is_set(config, key) for key in setting):
        return False
    forbids_recomputing = unset.is_set(config, "activation_checkpointing") and not config.activation_checkpointing
    if forbids_recomputing and effect_of(setting) == "recomputing":
        return False
    try:
        checks.check_ranks(load.from_dict(load.to_dict(config.override(setting))), ranks)
    except InputError:
        return False
    return True


def _path(config: Config) -> Path:
    assert config.run.dir is not None
    return Path(config.run.dir) / run_folder.REFIT
