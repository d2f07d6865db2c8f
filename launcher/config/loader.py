"""Hydra's config loader, with gacc's defaults beneath what it composes.

Single runs, `--cfg`, `--info` and every trial of a sweep compose through this one class. It leans on
Hydra's internals, which is why the dependency is held to one minor version.
"""

import re
import traceback
from collections import Counter
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import InputDefault, ResultDefault
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from gacc.launcher.config import keys, layers, limits, unset
from gacc.launcher.config.load import Tree, flatten, with_defaults
from gacc.launcher.config.overrides import key_of, quote
from gacc.launcher.config.schema import Config
from gacc.launcher.config.source import FILE_CHOICE, FILE_GROUP, ROOT, SHIPPED, SHIPPED_PROVIDER
from gacc.launcher.errors import InputError


class Loader(ConfigLoaderImpl):
    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.notes: list[str] = []
        """What the last composition did that plain Hydra would not."""
        self.base: Tree | None = None
        """A saved config that takes the place of the defaults."""
        self._chosen: dict[str, str] = {}
        """Each config group that the command line chooses from, with that override."""
        self._replaced: set[str] = set()
        """Collections, such as a mix, that the command line gives whole. Hydra would merge them into a file's."""
        self._origins: layers.Origins = {}
        self._set_by_user: set[str] = set()
        """The dotted keys whose values are the user's."""
        self._layer = 0

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        self.notes = []
        self._origins = {}
        self._set_by_user = set()
        self._layer = 0
        self._chosen = {key_of(line): line for line in overrides if self._is_choice(line)}
        self._replaced = {key for key in map(key_of, overrides) if key in keys.collections()}
        spelled = [self.with_prefix(line) for line in overrides]
        if self.repository.group_exists(FILE_GROUP):
            spelled.append(f"+{FILE_GROUP}={FILE_CHOICE}")
        try:
            cfg = super().load_configuration(config_name, spelled, run_mode, from_shell, validate_sweep_overrides)
        except RecursionError as error:
            raise _endless_defaults(error) from None
        cfg.hydra.overrides.task = [line for line in overrides if not _is_hydras(line)]

        tree = job_tree(cfg)
        limits.check_references(tree)
        self._note_command_line(tree, [line for line in spelled if line.startswith("++")])
        if run_mode == RunMode.RUN and isinstance(tree.get("task"), dict):
            layers.refuse_ignored(tree, self._origins)
            layers.supply_model(tree)
        layers.refuse_folder_references(tree)
        layers.cancel_replaced(tree, self._origins, self._chosen)
        layers.resolve_alternatives(tree, self._origins)
        layers.resolve_exclusive(tree, self._origins)
        layers.follow_metric(tree, self._origins)
        layers.mark_inherited(tree, self._origins)
        layers.mark_fitted(tree, self._origins)
        whole = with_defaults(tree)
        whole[keys.UNSET] = unset.record(whole, self._set_by_user)
        with open_dict(cfg):
            for name, value in whole.items():
                if name in tree and name in cfg.keys():  # noqa: SIM118  (`in cfg` would resolve the value)
                    del cfg[name]
                cfg[name] = value
        return cfg

    @property
    def set_by_user(self) -> set[str]:
        """The `section.key`s that the last composition took from the command line or the user's own recipes."""
        return {key for key, origin in self._origins.items() if not origin.shipped}

    def with_prefix(self, line: str) -> str:
        """Gives an override the prefix that Hydra wants. The schema, not a `+`, says which keys exist."""
        if line.startswith("~") or _is_hydras(line):
            return line
        if not self._is_choice(line):
            return f"++{line.lstrip('+')}"
        head, _, choice = line.partition("=")
        if re.fullmatch(r"[\w.-]+", choice):  # Even `null` or `1024` is a file's name here.
            line = f"{head}={quote(choice)}"
        group = key_of(line)
        if group == "recipe":
            return f"+{line.lstrip('+')}"
        return line.lstrip("+") if (SHIPPED / group).is_dir() else line

    def _is_choice(self, line: str) -> bool:
        group = key_of(line).partition("@")[0]
        field = keys.fields(Config).get(group)
        is_value = line.partition("=")[2].startswith("{") or (field is not None and not keys.section(field))
        return not is_value and self.repository.group_exists(group)

    def _note_command_line(self, tree: Tree, lines: list[str]) -> None:
        origin = layers.Origin(self._layer + 1, shipped=False)
        for line in lines:
            name, *inner = key_of(line).split(".")
            typed = []
            if inner:
                typed = [f"{name}.{inner[0]}"]
            elif isinstance(tree.get(name), dict):
                typed = [f"{name}.{key}" for key in tree[name] if f"{key}:" in line]
            self._origins |= dict.fromkeys(typed, origin)
            self._set_by_user |= {name, *typed}

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        result = super()._load_single_config(default, repo)
        path = str(default.config_path)
        if path.startswith("hydra/") or not isinstance(result.config, DictConfig):
            return result
        written = cast(Tree, OmegaConf.to_container(result.config))
        is_base = self.base is not None and path == ROOT
        tree = self._with_base(written, path)
        tree = self._without_chosen_groups(tree, path, "the run" if is_base else path)
        tree = self._without_replaced_collections(tree)
        if tree is not written:
            result = ConfigResult(result.provider, result.path, OmegaConf.create(tree), result.header)
        self._layer += 1
        origin = layers.Origin(self._layer, shipped=result.provider == SHIPPED_PROVIDER)
        if is_base:  # It holds every key, used or not, and was checked when it was saved.
            self._set_by_user |= unset.set_in_saved(tree)
            tree = {"train": tree.get("train")}
        elif origin.shipped:
            self._set_by_user -= flatten(tree).keys()
        else:
            self._set_by_user |= flatten(tree).keys()
        self._origins |= dict.fromkeys(layers.section_keys(tree), origin)
        return result

    def _with_base(self, tree: Tree, path: str) -> Tree:
        """A saved config joins the root file. It takes the place of each group's file, unless that is chosen anew."""
        if self.base is None:
            return tree
        if path == ROOT:
            return tree | self.base
        group = path.partition("/")[0]
        return {} if group in self.base and group not in self._chosen else tree

    def _without_chosen_groups(self, tree: Tree, path: str, source: str) -> Tree:
        """A choice such as `optimizer=sgd` replaces what other files set in that section."""
        for group, line in self._chosen.items():
            if group in tree and not path.startswith(f"{group}/"):
                dropped = ", ".join(layers.section_keys({group: tree[group]})) or group
                self.notes.append(f"{line.lstrip('+')} replaces what {source} sets: {dropped}")
                tree = {name: node for name, node in tree.items() if name != group}
        return tree

    def _without_replaced_collections(self, tree: Tree) -> Tree:
        for key in self._replaced:
            name, _, inner = key.partition(".")
            node = tree.get(name)
            if isinstance(node, dict) and node.get(inner):
                tree = tree | {name: node | {inner: {}}}
        return tree


def _endless_defaults(error: RecursionError) -> InputError:
    """The error for a circle of `defaults` lists. Hydra follows it until Python stops, so the stack has the files."""
    parents = [frame.f_locals.get("parent") for frame, _ in traceback.walk_tb(error.__traceback__)]
    visits = Counter(parent.get_config_path() for parent in parents if isinstance(parent, InputDefault))
    files = ", ".join(f"{path}.yaml" for path, count in visits.items() if count > 10) or "a config file"
    return InputError(
        f"The `defaults` list of {files} leads back to the same file. Remove that entry; to build on a shipped file "
        "of the same name, give yours another name."
    )


def _is_hydras(line: str) -> bool:
    return key_of(line).startswith(("hydra.", "hydra/"))


def job_tree(cfg: DictConfig, resolve: bool = False) -> Tree:
    """A composed config as a plain tree, without Hydra's own node."""
    tree: dict[Any, Any] = {}
    for name, value in cfg.items_ex(resolve=False):
        if name == "hydra":
            continue
        if resolve:
            value = cfg[name]
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve)
        tree[name] = value
    return tree
