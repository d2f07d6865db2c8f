"""Running work on a job's ranks: in this process, on ranks started here, under srun or under torchrun.

torch is imported only after every check that can do without it.
"""

import contextlib
import gc
import sys
from collections.abc import Callable, Set
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gacc.launcher.cluster import folder, guest, machine, own_modules, rank_count, signals, slurm
from gacc.launcher.cluster.failure import INTERRUPTED, Failure, RankFailed, end_now
from gacc.launcher.cluster.launchers import Launchers, speaks_for_the_job
from gacc.launcher.cluster.layouts import Layouts, noting_next_layout
from gacc.launcher.cluster.placement import Placement, inherited_placement
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import log_file, progress
from gacc.launcher.io.streams import echo_stderr, log_to_stderr

if TYPE_CHECKING:
    from gacc.launcher.distributed.world import World

T = TypeVar("T")
Work = Callable[[Config, "World"], T]
"""What each rank does once it has joined. It must pickle."""

_SLACK_S = 60
"""The back ends wait this much longer than the watchdog, whose message names the rank at fault."""
_MOST_COLLECTIONS = 8


def launch(
    config: Config,
    work: Work[T],
    *,
    given: Set[str] = frozenset(),
    isolate: bool = False,
    writes: bool = False,
    first: Callable[[Config, int], None] = lambda *_: None,
    then: Callable[[T], None] = lambda _: None,
) -> T:
    """Runs `work` on every rank, and returns the result of the first one here.

    `given` holds the keys on the command line. With `isolate`, even a lone rank is a new process. With `writes`, a run
    folder is made and locked. `first` gets the number of ranks, and may refuse the job before gacc starts them. `then`
    gets the result once for the whole job, when that lock has been released.
    """
    machine.raise_file_limit()
    placement = inherited_placement()
    step = slurm.step()
    with contextlib.ExitStack() as stack:
        stack.enter_context(progress.silenced(not speaks_for_the_job()))
        if placement is not None:
            rank_count.check_inherited(config, placement, given)
            return _run_inherited(config, partial(_under_torchrun, work, then) if writes else work, placement)
        if step is not None:
            machine.import_torch()
            from gacc.launcher.cluster.srun import tasks

            launchers: Launchers = stack.enter_context(tasks(step, config.run.dir, config.launch.timeout_s))
            placements = launchers.place(partial(rank_count.for_task, config.device, config.launch.nproc, step, given))
        else:
            if config.launch.nproc != "auto":
                check_ranks(config, config.launch.nproc, given)
            launchers = Launchers()
            placements = launchers.place(partial(rank_count.for_machine, config.device, config.launch.nproc))
        check_ranks(config, placements[0].size, given)
        launchers.from_first(partial(first, config, placements[0].size))
        result = _run_launcher(launchers, config, work, placements, isolate or step is not None, writes)
        if launchers.is_first:
            then(result)
        return result


def _run_inherited(config: Config, work: Work[T], placement: Placement) -> T:
    try:
        return _run_here(config, work, placement)
    except Exception as error:
        raise RankFailed(Failure.of(error, placement.rank)) from error


def _run_launcher(
    launchers: Launchers, config: Config, work: Work[T], placements: list[Placement], isolate: bool, writes: bool
) -> T:
    """Runs this launcher's ranks. The first launcher holds the folder's lock through every restart."""
    with contextlib.ExitStack() as stack:
        if writes:
            path = launchers.from_first(lambda: stack.enter_context(folder.prepare(config)).run.dir)
            config = config.in_folder(Path(str(path)))
            log_file.join(Path(str(path)), copies=launchers.is_first)
        layouts = Layouts(launchers, config, placements[0], refits=writes and config.launch.refit)
        if len(placements) == 1 and not isolate and not config.launch.max_restarts:
            with log_file.catching_faults():
                return _run_alone(layouts, work, placements[0])
        return _supervise(launchers, layouts, work, placements)


def _supervise(launchers: Launchers, layouts: Layouts, work: Work[T], placements: list[Placement]) -> T:
    from gacc.launcher.cluster.processes import run_ranks

    settings = layouts.config.launch
    # Neither the CUDA driver, which counting GPUs may start, nor the threads of the launchers' store survive a fork.
    # Nor does OpenMP's pool, which a user's process may have.
    fork = launchers.is_alone and not guest.is_guest() and rank_count.gpus(layouts.config.device) == 0
    restarts = 0
    while True:
        body = partial(_run_rank, layouts.config, work)
        places = [launchers.for_attempt(placement) for placement in placements]
        try:
            return run_ranks(
                body, places, fork, settings.timeout_s, launchers.failure_elsewhere, launchers.first_failure
            )
        except RankFailed as error:
            failure = error.failure
        may_restart = failure.restartable and restarts < settings.max_restarts
        if layouts.go_on(failure, may_restart):
            continue
        if not (may_restart and launchers.restart()):
            raise RankFailed(failure)
        restarts += 1
        if launchers.is_first:
            echo_stderr(f"gacc: {failure.message}\ngacc: restart {restarts} of {settings.max_restarts}")


def _run_alone(layouts: Layouts, work: Work[T], placement: Placement) -> T:
    """Runs a lone rank in this process. So does a refit: a new process would need a second CUDA context."""
    imported_before = set(sys.modules)
    while True:
        try:
            return _run_here(layouts.config, work, placement)
        except Exception as error:
            if not layouts.go_on(Failure.of(error)):
                raise
            _wait_for_gpu()
        if not guest.is_guest():  # A caller of `train` holds objects of those modules, which `borrowed` restores.
            own_modules.forget_used(imported_before)
        _free_memory(layouts.config)  # Only now has the error gone, whose frames hold the job.


def _wait_for_gpu() -> None:
    """Lets the copies that a failed job has queued end, before its pinned memory is unmapped."""
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _free_memory(config: Config) -> None:
    import torch

    from gacc.ops.torch_private import empty_host_cache

    if config.compile:  # Compiled code holds the modules that it was made for.
        torch.compiler.reset()
    # A backward that fails leaves its ready nodes, and so their graph, in this thread's queue until the next one.
    torch.zeros((), device="cpu", requires_grad=True).backward()
    for _ in range(_MOST_COLLECTIONS):  # After `compile`, one collection is not enough to free the weights.
        if not gc.collect():
            break
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        empty_host_cache()
        torch.cuda.reset_peak_memory_stats()


def _run_here(config: Config, work: Work[T], placement: Placement) -> T:
    if guest.is_guest() and placement.size == 1:  # No other rank waits for it, so a stall need not end the process.
        return _run_rank(config, work, placement, lambda failure: echo_stderr(f"gacc: warning: {failure.message}"))
    with signals.on_second_interrupt(partial(end_now, INTERRUPTED)):
        return _run_rank(config, work, placement, end_now)


def _run_rank(config: Config, work: Work[T], placement: Placement, end: Callable[[Failure], None]) -> T:
    machine.import_torch()
    from gacc.launcher.cluster.join import join, leave
    from gacc.launcher.cluster.watchdog import watched

    log_to_stderr()
    with progress.phase("Starting" if placement.size == 1 else f"Starting {placement.size} ranks"):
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
        log_file.join(Path(str(result.run.dir)), copies=world.rank < world.local_size)
        with log_file.catching_faults(), noting_next_layout(result, world) as fitted:
            outcome = work(fitted, world)
    if world.rank == 0:
        then(outcome)
    return outcome
