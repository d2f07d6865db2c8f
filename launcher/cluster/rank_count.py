"""How many ranks a launcher starts, and whether its machine can hold them."""

import os
from collections.abc import Set

from gacc.launcher.cluster import machine
from gacc.launcher.cluster.placement import Placement
from gacc.launcher.cluster.slurm import Step
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.schema import Auto, Config
from gacc.launcher.errors import InputError


def gpus(device: str) -> int:
    """The GPUs that a run with this `device` key may use here."""
    if device == "cpu":
        return 0
    machine.import_torch()
    import torch

    count = torch.cuda.device_count()
    if count == 0:
        machine.require_working_driver()
    if device == "cuda" and count == 0:
        raise InputError(machine.NO_GPU)
    return count


def for_machine(device: str, nproc: int | Auto) -> int:
    visible = gpus(device)
    size = max(visible, 1) if nproc == "auto" else nproc
    if 0 < visible < size:
        raise InputError(
            f"launch.nproc={size}, but this machine has {visible} GPU(s) and each rank needs its own. "
            f"Use at most {visible}, or device=cpu."
        )
    return size


def for_task(device: str, nproc: int | Auto, step: Step, given: Set[str]) -> int:
    """The ranks that an srun task starts: those of its node if it has that to itself, else one."""
    if step.tasks == step.nodes:
        return for_machine(device, nproc)
    if "launch.nproc" in given and nproc not in ("auto", step.tasks / step.nodes):
        raise InputError(
            f"launch.nproc={nproc}, but srun started {step.tasks} tasks on {step.nodes} node(s), "
            "and each is one rank. Leave launch.nproc out, or use --ntasks-per-node=1."
        )
    return 1


def check_inherited(config: Config, placement: Placement, given: Set[str]) -> None:
    ranks = placement.local_size
    if ranks and "launch.nproc" in given and config.launch.nproc not in ("auto", ranks):
        raise InputError(
            f"launch.nproc={config.launch.nproc}, but torchrun started {ranks} rank(s) on this machine. "
            "Leave launch.nproc out."
        )
    if "launch.max_restarts" in given and config.launch.max_restarts:
        raise InputError(
            "launch.max_restarts restarts only ranks that gacc started. Use torchrun's --max-restarts, and set run.dir."
        )
    check_ranks(config, placement.size, given)
    if not ranks or "CUDA_VISIBLE_DEVICES" in os.environ:
        return
    visible = gpus(config.device)
    if 0 < visible < ranks:
        raise InputError(
            f"torchrun started {ranks} ranks on a machine with {visible} GPU(s), and each needs its own. "
            f"Use --nproc-per-node={visible}, or device=cpu."
        )
