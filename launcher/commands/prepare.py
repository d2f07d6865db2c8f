"""`gacc prepare`: tokenise the data and fetch hub files, so that a job starts at once and with no network."""

import logging
import sys

from gacc.launcher.cluster import machine
from gacc.launcher.commands import flags
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import footer
from gacc.launcher.io.columns import labelled
from gacc.launcher.io.progress import phase
from gacc.launcher.io.streams import echo, log_to_stderr

_DESCRIPTION = """Tokenise the data and fetch hub files, so that compute nodes need no network.
It takes the arguments of `gacc train`, starts no ranks and makes no run folder.

  gacc prepare +recipe=bert data.path=corpus/
  gacc prepare +recipe=gpt 'data.path=shards/*.jsonl.gz' data.cache_dir=/scratch/gacc"""


def main(argv: list[str]) -> int:
    args, composer = flags.ConfigParser("prepare", _DESCRIPTION).read(argv)
    if args.multirun:
        raise InputError("`gacc prepare` does not sweep. Run it once for each value.")
    config = flags.one_config(composer, args, "prepare")
    log_to_stderr(logging.INFO)
    echo(f"Prepared\n{labelled(prepare(config), footer.room(sys.stdout), indent=2)}")
    return 0


@phase("Preparing the data and the model's files")
def prepare(config: Config) -> dict[str, str]:
    """Has the task fetch and cache what it needs, and returns its description."""
    machine.import_torch()
    from gacc.launcher.assembly.instantiate import make_task_read_only
    from gacc.launcher.assembly.samples import eval_samples, size_of, training_samples
    from gacc.launcher.data.mix import Mix
    from gacc.launcher.task.abilities import Describes, Prepares, supports

    task = make_task_read_only(config)
    if supports(task, Prepares):
        task.prepare()
    train = training_samples(task, config)
    held_out = eval_samples(task)

    lines = dict(task.describe()) if supports(task, Describes) else {}
    if isinstance(train, Mix):
        lines |= {f"source {name}": source.about for name, source in train.sources.items()}
    to_train = "a stream" if size_of(train) is None else f"{len(train):,}"
    to_evaluate = 0 if held_out is None else len(held_out)
    lines["samples"] = f"{to_train} to train on, {to_evaluate:,} to evaluate"
    return lines
