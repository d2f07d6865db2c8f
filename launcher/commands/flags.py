"""The flags of commands that compose a config, and the answers to those that only show it."""

import argparse
import itertools
from collections.abc import Callable, Iterable, Set
from typing import NoReturn

import yaml
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from gacc.launcher.cluster import naming, slurm
from gacc.launcher.cluster.launchers import speaks_for_the_job
from gacc.launcher.cluster.placement import inherited_placement
from gacc.launcher.config import keys
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.listing import group_listing, key_listing
from gacc.launcher.config.loader import job_tree
from gacc.launcher.config.overrides import to_hydra_syntax
from gacc.launcher.config.schema import TASK_SETTINGS, Config
from gacc.launcher.config.source import ROOT
from gacc.launcher.errors import Answered, InputError
from gacc.launcher.io.streams import echo, echo_stderr

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            prog=f"gacc {command}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=False,
        )
        self.add_argument("-h", "--help", action="store_true", help="show this help")
        self.add_argument(
            "-cd",
            "--config-dir",
            action="append",
            default=[],
            metavar="DIR",
            help="a folder with your own recipe/NAME.yaml, config groups and modules",
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are key=value, with no dashes: see `{self.prog} --help`.")


class ConfigParser(Parser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(command, description)
        self._trains = command in ("train", "submit")
        add = self.add_argument
        add("overrides", nargs="*", metavar="key=value", help="a config key, or a choice for a config group")
        add("-m", "--multirun", action="store_true", help="sweep over values: optimizer.lr=1e-3,1e-4")
        add("--from", dest="base", metavar="FILE", help="start from a recipe file, a saved config.yaml or a run")
        add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config and stop")
        add("--resolve", action="store_true", help="with --cfg: fill in the ${...} references")
        add("-p", "--package", metavar="KEY", help="with --cfg: print only this part")
        add("-i", "--info", choices=_INFO, help="print how Hydra composes the config (alone: all)")

    def read(
        self, argv: list[str], default_base: Callable[[list[str]], str | None] = lambda overrides: None
    ) -> tuple[argparse.Namespace, Composer]:
        """Parses a command line. If it only asks a question, as `--cfg` does, prints the answer and raises."""
        args = self.parse_intermixed_args(_with_info_value(argv))
        if (args.resolve or args.package) and not (args.cfg or args.help):
            raise InputError("--resolve and --package change what --cfg prints. Add --cfg job.")
        base = args.base or default_base(args.overrides)
        composer = Composer(args.config_dir, base, trains=self._trains, requeue_mark=naming.requeue_mark())
        if args.help:
            echo(f"{self.format_help()}\n{group_listing(composer)}\n\nkeys:\n{key_listing()}")
        elif args.info:
            _show_info(composer, args)
        elif args.cfg:
            _show_config(composer, args)
            print_notes(composer)
        else:
            return args, composer
        raise Answered


def _with_info_value(argv: list[str]) -> list[str]:
    """Gives a bare --info its value, so that it does not take the override after it for that."""
    words = []
    for word, following in itertools.pairwise([*argv, ""]):
        is_bare = word in ("-i", "--info") and following not in _INFO
        words.append("--info=all" if is_bare else word)
    return words


def is_sweep(cfg: DictConfig, args: argparse.Namespace) -> bool:
    return bool(args.multirun or cfg.hydra.mode == RunMode.MULTIRUN)


def one_config(composer: Composer, args: argparse.Namespace, command: str) -> Config:
    """Composes and checks the config of a command that does not sweep."""
    if args.multirun:
        raise InputError(f"`gacc {command}` takes one config. Leave -m out.")
    config = composer.validate(composer.compose(args.overrides))
    print_notes(composer)
    return config


def print_task_notes(configs: Iterable[Config], command: str, given: Set[str] = frozenset()) -> None:
    notes: list[str] = []
    for config in configs:
        notes += TASK_SETTINGS.notes(config, command, given)
    for note in dict.fromkeys(notes):
        echo_stderr(f"gacc: {note}")


def refuse_other_launchers(command: str) -> None:
    if inherited_placement() is not None or slurm.step() is not None:
        raise InputError(f"`gacc {command}` starts its own ranks. Run it as one task, without torchrun.")


def print_notes(composer: Composer) -> None:
    """Prints the composer's notes once for the job, however many processes compose its config."""
    if speaks_for_the_job():
        for note in [*composer.latest.take_notes(), *composer.loader.notes]:
            echo_stderr(f"gacc: {note}")


def _show_config(composer: Composer, args: argparse.Namespace) -> None:
    """Answers `--cfg`. The config is checked first, so this also tells whether a command line is sound."""
    cfg = composer.compose(args.overrides)
    _check(composer, cfg)
    with composer.explained():
        tree = {} if args.cfg == "hydra" else job_tree(cfg, resolve=args.resolve)
        tree.pop(keys.UNSET, None)  # A file that is made from this is the user's, with all its keys.
        if args.cfg != "job":
            tree = {"hydra": OmegaConf.to_container(cfg.hydra)} | tree
    shown = tree
    if args.package not in (None, "_global_"):
        for part in args.package.split("."):
            if not isinstance(shown, dict) or part not in shown:
                raise InputError(f"--package {args.package} is not in the config. Valid: {', '.join(tree)}.")
            shown = shown[part]
    print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")


def _show_info(composer: Composer, args: argparse.Namespace) -> None:
    lines = [composer.loader.with_prefix(to_hydra_syntax(line, args.multirun)) for line in args.overrides]
    with composer.explained():
        composer.hydra.show_info(args.info, config_name=ROOT, overrides=lines)


def _check(composer: Composer, cfg: DictConfig) -> None:
    """Validates a config that may have no task yet, so that the defaults can be looked at."""
    has_task = "task" in cfg
    with open_dict(cfg):
        cfg.setdefault("task", {"_target_": "unchosen"})
        composer.validate(cfg, may_fetch=False)
        if not has_task:
            del cfg["task"]
