"""The checkpoint that `RUN_DIR`, `--best` and `--ema` choose."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.cluster import machine
from gacc.launcher.config import latest
from gacc.launcher.config.schema import Eval
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder, text
from gacc.launcher.io.streams import echo_stderr

if TYPE_CHECKING:
    from gacc.launcher.checkpoint.parts import Reader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=latest.checkpoint, metavar="RUN_DIR", help="a run, a checkpoint or `latest`")
    parser.add_argument("--best", action="store_true", help="the checkpoint with the best eval.metric, not the newest")
    parser.add_argument("--ema", action="store_true", help="the moving average of the weights")


def open_reader(args: argparse.Namespace) -> tuple["Reader", str]:
    """The weights that the flags choose, and which they are, in words."""
    import torch

    from gacc.launcher.checkpoint import directory
    from gacc.launcher.distributed.world import World

    machine.raise_file_limit()  # The reader keeps every part open.
    alone = World(torch.device("cpu"))
    reader = directory.open_path(args.source, "", alone)
    description = str(reader.folder)
    if args.best:
        settings = Eval(**reader.manifest.config["eval"])
        path, value = _best(args.source, reader.manifest.progress, settings)
        reader = directory.open_path(path, "", alone)
        description = f"{reader.folder}, with {settings.metric} {text.number(value)},"
        if settings.metric.startswith("eval_ema_") and not args.ema:
            echo_stderr(f"gacc: warning: {settings.metric} is the moving average's. Add --ema to take that.")
    if args.ema:
        if "ema" not in reader.manifest.states:
            raise InputError(f"--ema: {reader.folder} was trained without ema.decay, so it has no moving average.")
        reader.use_average()
        description = f"the moving average of {description}"
    return reader, description


def _best(run: Path, progress: Progress, settings: Eval) -> tuple[Path, float]:
    """The run's best checkpoint and its score. Refuses if the best step's checkpoint was not kept."""
    from gacc.launcher.checkpoint import directory

    if not run_folder.checkpoints(run):
        raise InputError(f"--best chooses among a run's checkpoints, and {run} is one of them. Name the run folder.")
    found = directory.best(run, settings, progress.scored_from)
    best_kept = None if found is None else found[1]
    if settings.cost(progress.best) < settings.cost(best_kept):
        step = f" at step {progress.best_step}" if progress.best_step else ""
        kept = f" The best that it kept is {found[0]}, with {text.number(found[1])}." if found else ""
        raise InputError(
            f"--best: {run} had its best {settings.metric}, {text.number(progress.best)},{step} and has no checkpoint "
            f"of that.{kept} Train with checkpoint.keep_best=true."
        )
    if found is None:
        raise InputError(f"--best: no checkpoint of {run} has a value of {settings.metric}. Leave the flag out.")
    return found
