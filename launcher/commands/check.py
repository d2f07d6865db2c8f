"""`gacc check`: show that a config trains like one plain PyTorch process, and change nothing on disk."""

from functools import partial
from typing import TYPE_CHECKING

from gacc.launcher.check.shrink import CPU_RANKS, shrink
from gacc.launcher.check.verdict import Verdict
from gacc.launcher.cluster import counting
from gacc.launcher.cluster.launch import launch
from gacc.launcher.commands import flags
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.limits import MOST_CHECKED
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.report.columns import columns
from gacc.launcher.report.streams import say

if TYPE_CHECKING:
    from gacc.launcher.cluster.world import World

_DESCRIPTION = """Run a few small updates with this task and these strategies, beside plain PyTorch, and compare them.

  gacc check +recipe=bert
  gacc check +recipe=gpt sharding.stage=3 precision=bf16
  gacc check +recipe=bert slurm.nodes=16 slurm.gpus_per_node=8      (on a few CPU ranks, if there is no GPU)
  gacc check --config-dir mine +recipe=mine

Exit status: 0 they agree, 1 they differ, 2 bad config or input."""


def main(argv: list[str]) -> int:
    parser = flags.ConfigParser("check", _DESCRIPTION)
    parser.add_argument("--updates", type=int, default=3, metavar="N", help="updates to compare (3)")
    parser.add_argument(
        "--ranks", type=int, metavar="N", help=f"scale a larger job down to N ranks (the GPUs here, else {CPU_RANKS})"
    )
    args = parser.read(argv)
    composer = Composer(args.config_dir, args.base)
    if flags.answer(parser, composer, args):
        return 0
    for flag, value in (("--updates", args.updates), ("--ranks", args.ranks)):
        if value is not None and not 1 <= value <= MOST_CHECKED:
            raise InputError(f"{flag} cannot be {value}. Valid: a whole number from 1 to {MOST_CHECKED}.")
    flags.refuse_other_launchers("check")

    config = flags.one_config(composer, args, "check")
    if config.model is not None:  # Before references are filled in, so that it reaches the task.
        cfg = composer.compose(args.overrides)
        cfg.model.dropout = 0.0
        config = composer.validate(cfg)
    gpus = 0 if config.device == "cpu" else counting.gpus(config.model_copy(update={"device": "auto"}))
    small, changes = shrink(config, gpus, args.ranks)
    say(f"Changed for the check: {'; '.join(changes)}.")
    work = partial(_check, updates=args.updates, part_size=max(config.accumulation.micro_batch, 2))
    verdict = launch(small, work, writes=False)
    assert isinstance(verdict, Verdict)
    _show(verdict)
    return 1 if verdict.faults else 0


def _check(config: Config, world: "World", updates: int, part_size: int) -> Verdict:
    from gacc.launcher.check.rank import check

    return check(config, world, updates, part_size)


def _show(verdict: Verdict) -> None:
    say(f"\n{columns(list(verdict.lines.items()))}\n")
    rows = [
        (str(x.attempt), x.quantity, f"{x.found:.1e}", f"{x.allowed:.1e}", "ok" if x.agrees else "DIFFERS", x.detail)
        for x in verdict.differences
    ]
    if rows:
        say(f"{columns([('attempt', 'compared', 'difference', 'allowed', '', ''), *rows])}\n")
    for fault in verdict.faults:
        say(f"FAILED. {fault}")
    if not verdict.faults:
        say(f"Passed: {verdict.step} update(s) agree with one plain PyTorch process.")
