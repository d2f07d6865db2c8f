"""Run a config: in this process, on ranks started here, as a task of srun, or as one of torchrun's ranks.

torch is imported only after every check that can do without it.
"""

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Set
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gacc.launcher.cluster import counting, folder, machine, signals, slurm
from gacc.launcher.cluster.failure import Failure, RankFailed, end_now
from gacc.launcher.cluster.placement import Placement, inherited_placement
from gacc.launcher.cluster.team import Team
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.report.records import Outcome
from gacc.launcher.report.streams import remark, remark_on_logs

if TYPE_CHECKING:
    from gacc.launcher.cluster.world import World

Work = Callable[[Config, "World"], Outcome]
"""What each rank does once it has joined. It must pickle."""

_SLACK_S = 60
"""The back ends wait this much longer than the watchdog, whose message names the rank at fault."""


def _train(config: Config, world: "World") -> Outcome:
    from gacc.launcher.run import train

    return train(config, world)


def launch(
    config: Config, work: Work = _train, *, given: Set[str] = frozenset(), isolate: bool = False, writes: bool = True
) -> Outcome:
    """`given` holds the keys on the command line. With `isolate`, even a lone rank is a new process.

    Unless `writes`, no run folder is made or locked.
    """
    machine.raise_file_limit()
    if (placement := inherited_placement()) is not None:
        counting.check_inherited(config, placement, given)
        try:
            return _run_here(config, partial(_as_guest, work) if writes else work, placement)
        except Exception as error:
            raise RankFailed(Failure.of(error, placement.rank)) from error
    if (step := slurm.step()) is not None:
        from gacc.launcher.cluster.srun import tasks

        with tasks(step, config) as team:
            return _lead(team, config, work, partial(counting.for_task, config, step, given), given, True, writes)
    if config.launch.nproc != "auto":
        check_ranks(config, config.launch.nproc, given)
    return _lead(Team(), config, work, partial(counting.for_machine, config), given, isolate, writes)


def status_of(outcome: Outcome) -> int:
    return 0 if outcome.finished else os.EX_TEMPFAIL


def _lead(
    team: Team, config: Config, work: Work, count: Callable[[], int], given: Set[str], isolate: bool, writes: bool
) -> Outcome:
    """A launcher's whole job. The first one holds the folder's lock through every restart."""
    placements = team.place(count)
    check_ranks(config, placements[0].size, given)
    with contextlib.ExitStack() as stack:
        if writes:
            paths = team.gather(lambda: stack.enter_context(folder.prepare(config)).run.dir if team.is_first else None)
            config = folder.with_dir(config, Path(str(paths[0])))
        if len(placements) == 1 and not isolate and not config.launch.max_restarts:
            outcome = _run_here(config, work, placements[0])
        else:
            outcome = _supervise(team, config, work, placements)
    if team.is_first and not outcome.finished:
        slurm.requeue()
    return outcome


def _supervise(team: Team, config: Config, work: Work, placements: list[Placement]) -> Outcome:
    from gacc.launcher.cluster.processes import run_ranks

    # Neither the CUDA driver, which counting GPUs may start, nor the threads of a team's store survive a fork.
    fork = team.is_alone and counting.gpus(config) == 0
    body, allowed = partial(_run_rank, config, work), config.launch.max_restarts
    for restart in itertools.count(1):
        places = [team.for_attempt(placement) for placement in placements]
        try:
            return run_ranks(body, places, fork, config.launch.timeout_s, team.failure_elsewhere)
        except RankFailed as error:
            failure = team.settle(error.failure)
        if not (failure.may_pass and restart <= allowed and team.restart()):
            break
        if team.is_first:
            remark(f"gacc: {failure.message}\ngacc: restart {restart} of {allowed}")
    raise RankFailed(failure)


def _run_here(config: Config, work: Work, placement: Placement) -> Outcome:
    with signals.on_second_interrupt(partial(end_now, Failure(128 + signal.SIGINT, "interrupted"))):
        return _run_rank(config, work, placement, end_now)


def _run_rank(config: Config, work: Work, placement: Placement, end: Callable[[Failure], None]) -> Outcome:
    from gacc.launcher.cluster.join import join, leave
    from gacc.launcher.cluster.watchdog import watched

    remark_on_logs()
    world = join(placement, config, _SLACK_S)
    with watched(world, config.launch.timeout_s, end):
        outcome = work(config, world)
        world.gather(None)  # No watchdog stops while a rank is still at work.
    leave(world)
    return outcome


def _as_guest(work: Work, config: Config, world: "World") -> Outcome:
    """Under torchrun, rank 0 does a launcher's chores. It names the folder, so ranks agree whenever they started."""
    with contextlib.ExitStack() as stack:
        result: Config | InputError = config
        if world.rank == 0:
            try:
                result = stack.enter_context(folder.prepare(config))
            except InputError as error:
                result = error
        result = world.share(result)
        if isinstance(result, InputError):
            raise result
        outcome = work(result, world)
    if world.rank == 0 and not outcome.finished:
        slurm.requeue()
    return outcome
