"""`gacc check`: show that a config trains like one plain PyTorch process, and change nothing on disk."""

import sys
from functools import partial
from typing import TYPE_CHECKING

from gacc.launcher.check.result import CheckResult
from gacc.launcher.check.shrink import CPU_RANKS, shrink
from gacc.launcher.cluster import rank_count
from gacc.launcher.cluster.launch import launch
from gacc.launcher.commands import flags
from gacc.launcher.config.limits import MAX_CHECKED
from gacc.launcher.config.schema import Accumulation, Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import footer
from gacc.launcher.io.columns import labelled, table
from gacc.launcher.io.progress import phase
from gacc.launcher.io.streams import echo

if TYPE_CHECKING:
    from gacc.launcher.distributed.world import World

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
    args, composer = parser.read(argv)
    for flag, value in (("--updates", args.updates), ("--ranks", args.ranks)):
        if value is not None and not 1 <= value <= MAX_CHECKED:
            raise InputError(f"{flag} cannot be {value}. Valid: a whole number from 1 to {MAX_CHECKED}.")
    flags.refuse_other_launchers("check")

    config = flags.one_config(composer, args, "check")
    gpus = rank_count.gpus("cpu" if config.device == "cpu" else "auto")
    small, changes = shrink(config, gpus, args.ranks)
    echo(f"Changed for the check: {'; '.join(changes) or 'nothing'}.")
    asked = config.accumulation
    work = partial(_check, updates=args.updates, part_size=max(asked.samples, 2), is_split=_is_split(asked))
    result = launch(small, work)
    _show(result)
    return 1 if result.faults else 0


def _is_split(asked: Accumulation) -> bool:
    """Whether the config itself cuts a rank's samples into micro-batches."""
    if asked.micro_tokens is not None:
        return True
    if asked.steps == "auto":
        return asked.micro_batch != "auto"
    return asked.steps > 1


@phase("Comparing with plain PyTorch")
def _check(config: Config, world: "World", updates: int, part_size: int, is_split: bool) -> CheckResult:
    from gacc.launcher.check.rank import check

    return check(config, world, updates, part_size, is_split)


def _show(result: CheckResult) -> None:
    echo(f"\n{labelled(result.lines, footer.room(sys.stdout))}\n")
    rows = [("attempt", "compared", "difference", "allowed", "", "")]
    for each in result.differences:
        verdict = "ok" if each.agrees else "DIFFERS"
        rows.append(
            (str(each.attempt), each.quantity, f"{each.found:.1e}", f"{each.allowed:.1e}", verdict, each.detail)
        )
    if result.differences:
        echo(f"{table(rows)}\n")
    for fault in result.faults:
        echo(f"FAILED. {fault}")
    if not result.faults:
        echo(f"Passed: {result.step} update(s) agree with one plain PyTorch process.")
