"""`gacc train`: compose the config, then run it or sweep over it."""

import sys

from hydra.types import RunMode

from gacc.launcher.cluster.launch import launch, status_of
from gacc.launcher.cluster.placement import inherited_placement
from gacc.launcher.commands import flags
from gacc.launcher.commands.recipes import listing
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.overrides import key_of
from gacc.launcher.config.reference import reference

_DESCRIPTION = """Train, on ranks that gacc starts or those of torchrun.

  gacc train +recipe=bert
  gacc train +recipe=bert launch.nproc=2 accumulation.steps=4
  gacc train +recipe=bert -m optimizer.lr=1e-3,1e-4
  gacc train +recipe=bert --cfg job          (shows every key)
  gacc train --config-dir mine +recipe=mine

Exit status: 0 finished, 2 bad config or input, 75 stopped before the end, 1 any other failure."""


def main(argv: list[str]) -> int:
    parser = flags.ConfigParser("train", _DESCRIPTION)
    args = parser.read(argv)
    composer = Composer(args.config_dir)
    if args.help:
        print(f"{parser.format_help()}\n{listing(composer)}\n\nkeys:\n{reference()}")
        return 0
    if args.info:
        flags.show_info(composer, args)
        return 0
    if args.cfg:
        flags.show_config(composer, args)
        _print_notes(composer)
        return 0

    cfg = composer.compose(args.overrides, sweep=args.multirun)
    if args.multirun or cfg.hydra.mode == RunMode.MULTIRUN:
        from gacc.launcher.commands.sweep import sweep

        return sweep(composer, cfg)
    config = composer.validate(cfg)
    _print_notes(composer)
    return status_of(launch(config, given={key_of(line) for line in args.overrides}))


def _print_notes(composer: Composer) -> None:
    placement = inherited_placement()
    if placement is None or placement.rank == 0:
        for note in composer.loader.notes:
            print(f"gacc: {note}", file=sys.stderr)
