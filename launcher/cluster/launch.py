"""Running work on a job's ranks: in this process, on ranks started here, under srun or under torchrun.

torch is imported only after every check that can do without it.
"""

import contextlib
import itertools
import signal
from collections.abc import Callable, Set
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gacc.launcher.cluster import folder, guest, machine, rank_count, signals, slurm
from gacc.launcher.cluster.failure import Failure, RankFailed, end_now
from gacc.launcher.cluster.launchers import Launchers
from gacc.launcher.cluster.placement import Placement, inherited_placement
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io.streams import echo_stderr, log_to_stderr

if TYPE_CHECKING:
    from gacc.launcher.distributed.world import World

T = TypeVar("T")
Work = Callable[[Config, "World"], T]
"""What each rank does once it has joined. It must pickle."""

_SLACK_S = 60
"""The back ends wait this much longer than the watchdog, whose message names the rank at fault."""


def launch(
    config: Config,
    work: Work[T],
    *,
    given: Set[str] = frozenset(),
    isolate: bool = False,
    writes: bool = False,
    then: Callable[[T], None] = lambda _: None,
) -> T:
    """Runs `work` on every rank, and returns the result of the first one here.

    `given` holds the keys on the command line. With `isolate`, even a lone rank is a new process. With `writes`, a run
    folder is made and locked. `then` gets the result once for the whole job, when that lock has been released.
    """
    machine.raise_file_limit()
    placement = inherited_placement()
    if placement is not None:
        rank_count.check_inherited(config, placement, given)
        if writes:
            work = partial(_under_torchrun, work, then)
        try:
            return _run_here(config, work, placement)
        except Exception as error:
            raise RankFailed(Failure.of(error, placement.rank)) from error
    step = slurm.step()
    with contextlib.ExitStack() as stack:
        if step is not None:
            from gacc.launcher.cluster.srun import tasks

            launchers: Launchers = stack.enter_context(tasks(step, config.run.dir, config.launch.timeout_s))
            placements = launchers.place(partial(rank_count.for_task, config.device, config.launch.nproc, step, given))
        else:
            if config.launch.nproc != "auto":
                check_ranks(config, config.launch.nproc, given)
            launchers = Launchers()
            placements = launchers.place(partial(rank_count.for_machine, config.device, config.launch.nproc))
        check_ranks(config, placements[0].size, given)
        result = _run_launcher(launchers, config, work, placements, isolate or step is not None, writes)
        if launchers.is_first:
            then(result)
        return result


def _run_launcher(
    launchers: Launchers, config: Config, work: Work[T], placements: list[Placement], isolate: bool, writes: bool
) -> T:
    """Runs this launcher's ranks. The first launcher holds the folder's lock through every restart."""
    with contextlib.ExitStack() as stack:

        def prepare_folder() -> str | None:
            if not launchers.is_first:
                return None
            return stack.enter_context(folder.prepare(config)).run.dir

        if writes:
            paths = launchers.gather(prepare_folder)
            config = config.in_folder(Path(str(paths[0])))
        if len(placements) == 1 and not isolate and not config.launch.max_restarts:
            return _run_here(config, work, placements[0])
        return _supervise(launchers, config, work, placements)


def _supervise(launchers: Launchers, config: Config, work: Work[T], placements: list[Placement]) -> T:
    from gacc.launcher.cluster.processes import run_ranks

    # Neither the CUDA driver, which counting GPUs may start, nor the threads of the launchers' store survive a fork.
    # Nor does OpenMP's pool, which a user's process may have.
    fork = launchers.is_alone and not guest.is_guest() and rank_count.gpus(config.device) == 0
    body = partial(_run_rank, config, work)
    allowed = config.launch.max_restarts
    for restart in itertools.count(1):
        places = [launchers.for_attempt(placement) for placement in placements]
        try:
            return run_ranks(body, places, fork, config.launch.timeout_s, launchers.failure_elsewhere)
        except RankFailed as error:
            failure = launchers.first_failure(error.failure)
        if not (failure.restartable and restart <= allowed and launchers.restart()):
            break
        if launchers.is_first:
            echo_stderr(f"gacc: {failure.message}\ngacc: restart {restart} of {allowed}")
    raise RankFailed(failure)


def _run_here(config: Config, work: Work[T], placement: Placement) -> T:
    if guest.is_guest() and placement.size == 1:  # No other rank waits for it, so a stall need not end the process.
        return _run_rank(config, work, placement, lambda failure: echo_stderr(f"gacc: warning: {failure.message}"))
    with signals.on_second_interrupt(partial(end_now, Failure(128 + signal.SIGINT, "interrupted"))):
        return _run_rank(config, work, placement, end_now)


def _run_rank(config: Config, work: Work[T], placement: Placement, end: Callable[[Failure], None]) -> T:
    from gacc.launcher.cluster.join import join, leave
    from gacc.launcher.cluster.watchdog import watched

    log_to_stderr()
    world = join(placement, config, _SLACK_S)
    with watched(world, config.launch.timeout_s, end):
        outcome = work(config, world)
        world.gather(None)  # No watchdog stops while a rank is still at work.
    leave(world)
    return outcome


def _under_torchrun(work: Work[T], then: Callable[[T], None], config: Config, world: "World") -> T:
    """Runs `work` with rank 0 as the launcher. It names the folder, so ranks agree whenever they started."""
    with contextlib.ExitStack() as stack:
        result: Config | InputError = config
        if world.rank == 0:
            try:
                result = stack.enter_context(folder.prepare(config))
            except InputError as error:
                result = error
        result = world.broadcast_object(result)
        if isinstance(result, InputError):
            raise result
        outcome = work(result, world)
    if world.rank == 0:
        then(outcome)
    return outcome
