"""From a command line to a checked `Config`, through Hydra."""

import os
import pkgutil
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gacc.launcher.config import keys, limits, other_trainers, saved, source
from gacc.launcher.config.checks import check_warmup
from gacc.launcher.config.latest import LATEST, RUN_KEYS, Latest, is_latest
from gacc.launcher.config.load import Tree, from_dict, map_leaves, to_dict
from gacc.launcher.config.loader import Loader, job_tree
from gacc.launcher.config.nodes import Draft
from gacc.launcher.config.overrides import key_of, swept, to_hydra_syntax, with_values
from gacc.launcher.config.plugins import make_importable, restore_modules
from gacc.launcher.config.schema import TASK_SETTINGS, Config
from gacc.launcher.config.source import (
    ROOT,
    SHIPPED,
    SHIPPED_PROVIDER,
    USER_PROVIDER,
    RecipeFile,
    YamlFolder,
    escape,
    parse,
    read_text,
)
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded

_RUN_DIR = "run.dir"
_BRANCH = "checkpoint.branch_from"


class Composer:
    """Composes a config from the users' folders, in order, and then from gacc's own.

    Overrides apply to a saved config if there is one: the file `base`, or that of the run that `run.dir` names
    when nothing else gives a task. A new branch then takes its trunk's. If `base` is a recipe, it is the last file.

    `latest` becomes a path, the same one in every composition. `trains` says that the command makes `run.dir`, and
    `requeue_mark` names a file in the folder that it had before its job was requeued.
    """

    def __init__(
        self,
        config_dirs: Sequence[str] = (),
        base: str | None = None,
        *,
        trains: bool = True,
        requeue_mark: str | None = None,
    ) -> None:
        version.setbase("1.3")
        OmegaConf.register_new_resolver(
            "gacc.if_set", lambda x, then, other: other if x is None else then, replace=True
        )
        search_path = create_config_search_path(None)
        SourcesRegistry.instance().register(YamlFolder)
        self.folders = [*map(_config_dir, config_dirs), SHIPPED]
        make_importable(Path.cwd())
        for folder in self.folders:
            provider = SHIPPED_PROVIDER if folder is SHIPPED else USER_PROVIDER
            search_path.prepend(provider, f"{YamlFolder.scheme()}://{folder}", SearchPathQuery("schema"))
            if folder is not SHIPPED:
                make_importable(folder)
        self._recipe = _recipe_in(base) if base else None
        if base and self._recipe is not None:
            SourcesRegistry.instance().register(RecipeFile)
            file = f"{RecipeFile.scheme()}://{expanded(base).absolute()}"
            search_path.prepend(USER_PROVIDER, file, SearchPathQuery("schema"))
        self.loader = Loader(search_path)
        self.latest = Latest(requeue_mark)
        self._base = base
        self._trains = trains
        self.hydra = Hydra(task_name="gacc", config_loader=self.loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(self.hydra)

    def compose(self, overrides: Sequence[str], sweep: bool = False) -> DictConfig:
        """Composes the whole tree, Hydra's own node included, neither resolved nor validated."""
        self._check_files(overrides)
        lines = [to_hydra_syntax(line, sweep) for line in overrides]
        mode = RunMode.MULTIRUN if sweep else RunMode.RUN
        with self.explained():
            limits.check_sweep(lines)
            lines = self._choose_base(lines, sweep)
            cfg = self.loader.load_configuration(ROOT, lines, mode)
            if self.loader.base is None:  # A recipe may say `latest` too. In a saved config it is a folder's name.
                resolved = self._without_latest(lines, RUN_KEYS, cfg, sweep)
                if resolved != lines:
                    cfg = self.loader.load_configuration(ROOT, resolved, mode)
        HydraConfig.instance().set_config(cfg)
        return cfg

    def _check_files(self, overrides: Sequence[str]) -> None:
        """Refuses a file's name where it does not belong, and a second recipe beside one that builds on its own."""
        for line in overrides:
            if "=" not in line:
                source.refuse_misplaced(line)
            elif key_of(line) == "recipe":
                source.refuse_misplaced(line.partition("=")[2])
                if others := source.built_on(self._recipe or {}):
                    raise InputError(f"{self._base} builds on the recipe {others[0]}. Leave {line} out.")

    def _choose_base(self, lines: list[str], sweep: bool) -> list[str]:
        """Gives the loader the saved config to start from, if any. Returns `lines` with a path for each `latest`."""
        self.loader.base = None
        base_is_latest = is_latest(self._base)
        if self._base and not base_is_latest and self._recipe is None:
            named = expanded(self._base)
            self._start_from(run_folder.config_of(named) if named.is_dir() else named)

        typed = [key for key in RUN_KEYS if key in map(key_of, lines)]
        if base_is_latest or any(LATEST in line for line in lines if key_of(line) in typed):
            draft = self.loader.load_configuration(ROOT, lines, RunMode.MULTIRUN)
            lines = self._without_latest(lines, typed, draft, sweep)

        if not self._base:
            self._start_from_named_run(lines)
        elif base_is_latest:
            self._start_from(self.latest.config(self._base, self._trains))
        return lines

    def _start_from(self, base: Path, is_trunk: bool = False) -> None:
        restore_modules(base.parent)
        layer = _as_layer(parse(read_text(base), base))
        if is_trunk:  # A branch needs a folder of its own.
            layer["run"] = {"dir": None}
        self.loader.base = layer

    def _without_latest(self, lines: list[str], names: Sequence[str], cfg: DictConfig, sweep: bool) -> list[str]:
        """`lines` with a real path for each of the keys `names` that says `latest` in `cfg`."""
        run_dirs = _known(cfg, _RUN_DIR)
        asked = list(filter(is_latest, run_dirs))
        if _RUN_DIR in names and asked:
            if self._makes_a_new_folder(lines, cfg):
                self.latest.note_new_folder()
            else:
                paths = {text: self.latest.run_dir(text) for text in asked}
                lines = with_values(lines, _RUN_DIR, paths)
                run_dirs = list(paths.values())
        self.latest.own(run_dirs[0] if run_dirs else None, sweep)
        for key in names:
            if key == _RUN_DIR:
                continue
            paths = {text: self.latest.source(key, text) for text in _known(cfg, key) if is_latest(text)}
            if paths:
                lines = with_values(lines, key, paths)
        return lines

    def _makes_a_new_folder(self, lines: list[str], cfg: DictConfig) -> bool:
        """Whether `run.dir=latest` is the name of a new run's folder, since the task comes from somewhere else."""
        has_task = self._base or _known(cfg, _BRANCH) or "recipe" in map(key_of, lines) or _has_task(job_tree(cfg))
        if not has_task:
            return False
        return self._trains or not self.latest.exists()

    def _start_from_named_run(self, lines: list[str]) -> None:
        """If nothing gives a task, starts from the config of the run in `run.dir`, or else from that of its trunk."""
        named = set(map(key_of, lines))
        if named.isdisjoint((_RUN_DIR, _BRANCH)) or "recipe" in named:
            return
        cfg = self.loader.load_configuration(ROOT, lines, RunMode.MULTIRUN)
        tree = job_tree(cfg)
        if not all(isinstance(tree[name], dict) for name in ("run", "checkpoint")):
            return
        run_dir = cfg.run.dir if tree["run"]["dir"] else None
        trunks = self.trunks(cfg)
        if _has_task(tree) or not (run_dir or trunks):
            return

        folder = expanded(str(run_dir))
        if run_dir and (folder / run_folder.CONFIG).is_file():
            self._start_from(folder / run_folder.CONFIG)
            if not _has_task(self.loader.base or {}):
                raise InputError(
                    f"No task is set, and {folder / run_folder.CONFIG} names none, so it is no run's config. "
                    "Use another run.dir, and give a config of your own to --from."
                )
            return
        trunk_runs = {run_folder.named_by(expanded(trunk).absolute()) for trunk in trunks}
        trunk_run = next(iter(trunk_runs)) if len(trunk_runs) == 1 else None
        if trunk_run and (trunk_run / run_folder.CONFIG).is_file():
            self._start_from(trunk_run / run_folder.CONFIG, is_trunk=True)
            return
        where = f"{_BRANCH}={','.join(trunks)}" if trunks else f"run.dir={folder}"
        what = "single run" if len(trunk_runs) > 1 else "run"
        raise InputError(
            f"No task is set, and {where} holds no {what} to take one from. "
            "Name a folder with a config.yaml, or choose a recipe, as in +recipe=bert."
        )

    def trunks(self, cfg: DictConfig) -> list[str]:
        """What `checkpoint.branch_from` names, in any trial of a sweep."""
        with self.explained():
            return _values(cfg, _BRANCH)

    def validate(self, cfg: DictConfig, may_fetch: bool = True) -> Config:
        """Checks a composed tree. Values are normalised in `cfg` too, so references see 100000 where 1e5 was typed."""
        with self.explained():
            self._complete(cfg, may_fetch)
            tree = job_tree(cfg, resolve=True)
            _normalise(cfg, tree, to_dict(from_dict(tree)))
            config = from_dict(job_tree(cfg, resolve=True))
        if config.train.steps and "warmup_steps" not in config.schedule.inherited and self._starts_anew(config):
            check_warmup(config.schedule, config.train.steps)
        return config

    def _complete(self, cfg: DictConfig, may_fetch: bool) -> None:
        """Writes into `cfg` the values that the task's files decide, such as the rank of an adapter."""
        tree = job_tree(cfg, resolve=True)
        if saved.value(tree, TASK_SETTINGS.start_keys[0]) is None:
            return
        complete = pkgutil.resolve_name(TASK_SETTINGS.completer)
        for key, value in complete(Draft(tree, self.loader.set_by_user, may_fetch)).items():
            OmegaConf.update(cfg, key, _escaped(value), merge=False, force_add=True)

    def _starts_anew(self, config: Config) -> bool:
        """Whether there is surely no checkpoint, which would have a say in the schedule."""
        if self.loader.base is not None or config.checkpoint.branch_from:
            return False
        return not config.run.dir or run_folder.named_by(expanded(config.run.dir)) is None

    def choices(self, group: str) -> dict[str, Path]:
        """A config group's files, by name."""
        found: dict[str, Path] = {}
        for folder in reversed(self.folders):  # An earlier folder's file hides a later one's.
            found |= {path.stem: path for path in (folder / group).glob("*.yaml")}
        return dict(sorted(found.items()))

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns Hydra's and OmegaConf's errors into one short message."""
        try:
            yield
        except MissingConfigException as error:
            raise InputError(self._missing(error)) from None
        except HydraException as error:
            cause = error.__cause__ or error.__context__
            if isinstance(cause, MissingConfigException):
                raise InputError(self._missing(cause)) from None
            if isinstance(cause, InputError):
                raise cause from None
            if str(error).startswith("Could not delete"):
                raise InputError(f"{error} `~` removes only what a file set. Use key=null instead.") from None
            detail = _omegaconf_message(cause) if isinstance(cause, OmegaConfBaseException) else ""
            raise InputError(f"{error}\n{detail}".strip()) from None
        except OmegaConfBaseException as error:
            raise InputError(_omegaconf_message(error)) from None

    def _missing(self, error: MissingConfigException) -> str:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        choices = self.choices(group) if group else {}
        if not choices:
            return re.split(r"\n\s*\n", str(error))[0]
        for folder in self.folders:
            misnamed = folder / group / f"{name}.yml"
            if misnamed.is_file():
                other_trainers.refuse(source.read(misnamed), misnamed)
                return f"Hydra reads only files that end in .yaml. Rename {misnamed}."
        return (
            f"There is no {group} named {name}.{keys.suggest(name, choices)} Valid: {', '.join(choices)}. "
            f"For your own, write DIR/{group}/{name}.yaml and add --config-dir DIR."
        )


def _recipe_in(base: str) -> Tree | None:
    """The recipe that `--from` names, or None if that is a saved config or a run."""
    path = expanded(base)
    if is_latest(base) or not os.path.isfile(path):  # noqa: PTH113  (pathlib raises where access is denied)
        return None
    tree = source.read(path)
    other_trainers.refuse(tree, path)
    return tree if source.is_recipe(read_text(path)) else None


def _has_task(tree: Tree) -> bool:
    return keys.TARGET in str(tree.get("task"))


def _values(cfg: DictConfig, key: str) -> list[str]:
    """A key's value as text, or each that a sweep gives it. Empty for null."""
    named = OmegaConf.select(cfg, key, throw_on_resolution_failure=False)
    if choices := swept(cfg.hydra.overrides.task, key):
        return choices
    return [str(named)] if named else []


def _known(cfg: DictConfig, key: str) -> list[str]:
    """A key's values, or none if a reference in it cannot be filled in yet, as before a sweep's trials."""
    try:
        return _values(cfg, key)
    except OmegaConfBaseException:
        return []


def _as_layer(tree: Tree) -> Tree:
    """A saved config as a layer. The task's copies of `model` and `data` become references, which overrides reach."""
    layer: Tree = _escaped(tree)
    for key, name in saved.task_copies(tree).items():
        layer["task"][key] = f"${{{name}}}"
    return layer


def _config_dir(text: str) -> Path:
    folder = expanded(text).resolve()
    if not folder.is_dir():
        raise InputError(f"--config-dir {text} is not a folder. Name the one that holds recipe/NAME.yaml.")
    return folder


def _omegaconf_message(error: OmegaConfBaseException) -> str:
    where = f"{error.full_key}: " if error.full_key else ""
    hint = r" Write \${ for the text ${." if "Interpolation" in type(error).__name__ else ""
    return f"{where}{str(error).splitlines()[0].rstrip('.')}.{hint}"


def _normalise(cfg: DictConfig, before: dict[str, Any], after: dict[str, Any], prefix: str = "") -> None:
    """Writes into `cfg` each value that validating changed from `before` to `after`."""
    for name, old in before.items():
        new = after.get(name, old)
        if repr(old) == repr(new):
            continue
        if isinstance(old, dict) and isinstance(new, dict) and f"{prefix}{name}" not in keys.collections():
            if not OmegaConf.is_interpolation(cfg, name):
                _normalise(cfg[name], old, new, f"{prefix}{name}.")
        else:
            cfg[name] = _escaped(new)


def _escaped(value: Any) -> Any:
    return map_leaves(lambda leaf: escape(leaf) if isinstance(leaf, str) else leaf, value)
