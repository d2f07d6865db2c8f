"""`gacc eval`: score a checkpoint or a pretrained model, and change nothing on disk."""

import sys
from functools import partial
from typing import TYPE_CHECKING

from gacc.launcher.cluster import folder
from gacc.launcher.cluster.launch import launch
from gacc.launcher.commands import flags
from gacc.launcher.config.latest import LATEST, is_latest
from gacc.launcher.config.overrides import key_of
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import footer, progress, run_folder, text
from gacc.launcher.io.files import expanded
from gacc.launcher.io.folding import fold
from gacc.launcher.io.streams import echo
from gacc.launcher.report import samples
from gacc.launcher.report.jsonl import strict_json
from gacc.launcher.report.records import Row

if TYPE_CHECKING:
    from gacc.launcher.distributed.world import World

_DESCRIPTION = """Score a checkpoint or a pretrained model on the task's held-out data.

  gacc eval run.dir=runs/mine                      (its newest checkpoint, with its own config)
  gacc eval run.dir=runs/mine/checkpoints/step-500
  gacc eval run.dir=latest                         (the newest run under runs/)
  gacc eval run.dir=runs/mine data.eval_path=other.txt launch.nproc=2
  gacc eval +recipe=gpt model.pretrained=distilbert/distilgpt2"""


def main(argv: list[str]) -> int:
    parser = flags.ConfigParser("eval", _DESCRIPTION)
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")
    args, composer = parser.read(argv, _config_above)
    config = flags.one_config(composer, args, "eval")
    given = set(map(key_of, args.overrides))
    if config.run.dir and config.checkpoint.init_from and "checkpoint.init_from" in given:
        raise InputError(
            f"run.dir={config.run.dir} and checkpoint.init_from both name weights to score. "
            f"For the second, set run.dir={config.checkpoint.init_from}."
        )
    flags.print_task_notes([config], "eval", given)
    if config.run.dir:  # The run is found above a checkpoint, which a bare `step-N` would not show.
        config = config.in_folder(folder.top(config.run.dir))
    launch(config, partial(_score, as_json=args.json))
    return 0


def _config_above(overrides: list[str]) -> str | None:
    """The config of the run, where `run.dir` names one of its checkpoints and nothing else gives a task."""
    values = {key_of(line): line.partition("=")[2] for line in overrides}
    if "run.dir" not in values or values.keys() & {"recipe", "task._target_"}:
        return None
    if is_latest(values["run.dir"]):
        return LATEST
    above = expanded(values["run.dir"]).absolute().parent
    config = above.parent / run_folder.CONFIG
    return str(config) if above.name == "checkpoints" and config.is_file() else None


def _score(config: Config, world: "World", as_json: bool) -> None:
    with progress.phase("Loading the trainer"):
        from gacc.launcher.training.evaluation import score

    outcome = score(config, world)
    if world.rank != 0:
        return
    if as_json:
        row: Row = {"step": outcome.step, **outcome.scores}
        if outcome.samples:
            row["samples"] = outcome.samples
        echo(strict_json(row))
    else:
        scores = f"step {outcome.step}  {text.scores(outcome.scores)}"
        lines = [*fold(scores, footer.room(sys.stdout) - 2), *map(samples.shown, outcome.samples)]
        echo(text.printable("\n  ".join(lines)))
