"""Run a config: in this process, on ranks started here, or as one of torchrun's ranks.

torch is imported only after every check that can do without it.
"""

import os
from collections.abc import Callable, Set
from functools import partial
from typing import TYPE_CHECKING

from gacc.launcher.cluster import folder, machine
from gacc.launcher.cluster.failure import Failure, RankFailed
from gacc.launcher.cluster.placement import Placement, inherited_placement
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.report.records import Outcome

if TYPE_CHECKING:
    from gacc.launcher.cluster.world import World

Work = Callable[[Config, "World"], Outcome]
"""What each rank does once it has joined. It must pickle."""


def _train(config: Config, world: "World") -> Outcome:
    from gacc.launcher.run import train

    return train(config, world)


def launch(config: Config, work: Work = _train, *, given: Set[str] = frozenset(), isolate: bool = False) -> Outcome:
    """`given` holds the keys on the command line. With `isolate`, even a lone rank is a new process."""
    if (placement := inherited_placement()) is not None:
        _check_inherited(config, placement, given)
        try:
            return _run_rank(config, work, placement)
        except Exception as error:
            raise RankFailed(Failure.of(error, placement.rank)) from error

    if config.launch.nproc != "auto":
        check_ranks(config, config.launch.nproc, given)
    gpus = _count_gpus(config)
    size = max(gpus, 1) if config.launch.nproc == "auto" else config.launch.nproc
    check_ranks(config, size, given)
    if 0 < gpus < size:
        raise InputError(
            f"launch.nproc={size}, but this machine has {gpus} GPU(s) and each rank needs its own. "
            f"Use at most {gpus}, or device=cpu."
        )
    if size == 1 and not isolate:
        return _run_rank(config, work, Placement())

    from gacc.launcher.cluster.processes import run_ranks

    # Counting GPUs may start the CUDA driver, which does not survive a fork.
    return run_ranks(partial(_run_rank, config, work), size, fork=gpus == 0)


def status_of(outcome: Outcome) -> int:
    return 0 if outcome.finished else os.EX_TEMPFAIL


def _run_rank(config: Config, work: Work, placement: Placement) -> Outcome:
    from gacc.launcher.cluster.join import join, leave

    world = join(placement, config)
    outcome = work(_share_folder(config, world), world)
    leave(world)
    return outcome


def _share_folder(config: Config, world: "World") -> Config:
    """Rank 0 names and prepares the folder, so ranks agree on it whenever they started."""
    result: Config | InputError = config
    if world.rank == 0:
        try:
            result = folder.prepare(config)
        except InputError as error:
            result = error
    result = world.share(result)
    if isinstance(result, InputError):
        raise result
    return result


def _count_gpus(config: Config) -> int:
    if config.device == "cpu":
        return 0
    import torch

    gpus = torch.cuda.device_count()
    if config.device == "cuda" and gpus == 0:
        raise InputError(machine.NO_GPU)
    return gpus


def _check_inherited(config: Config, placement: Placement, given: Set[str]) -> None:
    ranks = placement.local_size
    if "launch.nproc" in given and config.launch.nproc not in ("auto", ranks):
        raise InputError(
            f"launch.nproc={config.launch.nproc}, but torchrun started {ranks} rank(s) on this machine. "
            "Leave launch.nproc out."
        )
    check_ranks(config, placement.size, given)
    if "CUDA_VISIBLE_DEVICES" not in os.environ and 0 < (gpus := _count_gpus(config)) < ranks:
        raise InputError(
            f"torchrun started {ranks} ranks on a machine with {gpus} GPU(s), and each needs its own. "
            f"Use --nproc-per-node={gpus}, or device=cpu."
        )
