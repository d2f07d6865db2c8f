"""`gacc prepare`: tokenise the data and fetch hub files, so that a job starts at once and with no network."""

import logging
from pathlib import Path
from typing import Any

from gacc.launcher.cluster.folder import with_dir
from gacc.launcher.commands import flags
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.report.streams import remark, remark_on_logs, say

_DESCRIPTION = """Tokenise the data and fetch hub files, so that compute nodes need no network.
It takes the arguments of `gacc train`, starts no ranks and makes no run folder.

  gacc prepare +recipe=bert data.path=corpus/
  gacc prepare +recipe=gpt 'data.path=shards/*.jsonl.gz' data.cache_dir=/scratch/gacc"""


def main(argv: list[str]) -> int:
    parser = flags.ConfigParser("prepare", _DESCRIPTION)
    args = parser.read(argv)
    composer = Composer(args.config_dir, args.base)
    if args.help:
        print(parser.format_help())
    elif args.info:
        flags.show_info(composer, args)
    elif args.cfg:
        flags.show_config(composer, args)
    elif args.multirun:
        raise InputError("`gacc prepare` does not sweep. Run it once for each data.path or data.tokenizer.")
    else:
        config = composer.validate(composer.compose(args.overrides))
        for note in composer.loader.notes:
            remark(f"gacc: {note}")
        remark_on_logs(logging.INFO)
        _show(prepare(config))
    return 0


def prepare(config: Config) -> dict[str, str]:
    """Returns the task's description."""
    from gacc.launcher import making
    from gacc.launcher.task import has_method

    # A run that has begun lends its tokenizer. Any other folder is left alone.
    if config.run.dir is not None and not Path(config.run.dir, "config.yaml").is_file():
        config = with_dir(config, None)
    task: Any = making.make_task(config)
    if has_method(task, "prepare"):
        task.prepare()
    train, held_out = making.dataset(task, "train"), making.dataset(task, "eval")
    if train is None:
        raise InputError("The task's dataset('train') has no samples.")
    samples = f"{len(train):,} to train on, {0 if held_out is None else len(held_out):,} to evaluate"
    return {**(task.describe() if has_method(task, "describe") else {}), "samples": samples}


def _show(lines: dict[str, str]) -> None:
    margin = max(map(len, lines))
    print("Prepared")
    for label, value in lines.items():
        say(f"  {label:<{margin}}  {value}")
