"""What a rank checks and sets up before it offloads, and what the summary says of it."""

import socket
from collections import Counter

import psutil
import torch
from rich.filesize import decimal

from gacc.launcher.assembly.optimizer import shard_count, state_bytes, whole_state_bytes
from gacc.launcher.cluster import machine
from gacc.launcher.distributed.mesh import STAGE
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.interface import Engine, Setup
from gacc.launcher.errors import InputError
from gacc.launcher.model.parameters import DTYPES
from gacc.ops.layout import ceil_div
from gacc.ops.offloaded import is_streamed, staging_bytes
from gacc.ops.optimizers import Optimizer


def optimizer_bytes(setup: Setup, optimizer: Optimizer, zero_stage: int) -> int:
    """The host memory that `offload.optimizer` takes for the mean rank of a pipeline stage."""
    config = setup.config
    if not config.offload.optimizer:
        return 0
    shards = shard_count(setup, zero_stage)
    with_owners = whole_state_bytes(optimizer, setup.tensors)
    in_pieces = state_bytes(optimizer, setup.tensors, config.ema) - with_owners
    whole: Counter[torch.dtype] = Counter()
    for tensor in setup.tensors:
        whole[tensor.dtype] += tensor.numel
    owned = {dtype: ceil_div(count, shards) for dtype, count in whole.items()}
    staging = staging_bytes(optimizer, owned, DTYPES[config.accumulation.dtype])
    return in_pieces // shards + with_owners // setup.mesh.size(*STAGE) + staging


def require_room_for_optimizer(setup: Setup, offloaded: int) -> None:
    """Checks the larger of two peaks: that of training, and that of moving a model that was built whole."""
    built = {name: p for name, p in setup.root.model.named_parameters() if p.is_cpu}
    built_bytes = sum(parameter.nbytes for parameter in built.values())
    shards = shard_count(setup, setup.config.sharding.stage)
    set_aside = 4 * sum(tensor.numel for tensor in setup.tensors if tensor.name in built) // shards
    at_start = built_bytes + 2 * set_aside  # The masters exist before their first values are let go.
    require_host_memory(setup.mesh.world, max(offloaded, at_start), "offload.optimizer=true", released=built_bytes)


def require_host_memory(world: World, offloaded: int, keys: str, released: int = 0) -> None:
    """Refuses a job if any node lacks the memory for what its ranks hold now and what they are to offload.

    Pinned memory cannot be swapped out, so the system would kill a rank without a word. Every rank must call this.
    `released` is the part of what this rank holds now that it frees first.
    """
    node = socket.gethostname()
    own = max(psutil.Process().memory_full_info().uss - released, 0)
    figures = world.gather((node, offloaded, own))
    _, offloads, holdings = zip(*(each for each in figures if each[0] == node), strict=True)
    # By the mean rank, since containers on several machines may have one name.
    needed = world.local_size * sum(offloads) // len(offloads)
    held = world.local_size * sum(holdings) // len(holdings)
    memory = machine.usable_memory()
    fault = None
    if needed + held > memory:
        fault = (
            f"{keys} needs {decimal(needed)} of host memory for the {world.local_size} rank(s) on {node}. The job may "
            f"use {decimal(memory)} there, and holds {decimal(held)} already. Ask for more memory, as with "
            "slurm.extra.mem, or spread the job over more machines. `gacc plan` shows what each layout needs."
        )
    for each in world.gather(fault):
        if each is not None:
            raise InputError(each)


def take_threads(world: World) -> None:
    """Gives a GPU rank that has one thread, as torchrun leaves it, its share of the cores for the host's update."""
    if world.device.type == "cuda" and torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, machine.usable_cores() // world.local_size))


def require_host_masters(setup: Setup, engine: Engine) -> None:
    """Refuses a user's own engine that does not keep its masters on the host, apart from the working weights."""
    is_offloaded = all(piece.master.is_cpu and piece.weight is not None for piece in engine.pieces)
    if not all(setup.mesh.world.gather(is_offloaded)):
        raise InputError(
            f"The engine of sharding._target_={setup.config.sharding.target} does not keep its master weights in host "
            "memory, as offload.optimizer=true needs. Build it on FlatEngine, or use offload.optimizer=false."
        )


def describe(setup: Setup, optimizer: Optimizer, offloaded: int) -> dict[str, str]:
    """The summary's line, for a rank that keeps `offloaded` bytes on the host."""
    config = setup.config
    if not config.offload.optimizer:
        return {}
    kept = ["master weights", "optimizer state"]
    if config.ema.decay is not None:
        kept.append("the average")
    if not is_streamed(optimizer):
        kept.append("a copy of the gradient")
    listed = f"{', '.join(kept[:-1])} and {kept[-1]}"
    threads = torch.get_num_threads()
    return {"offloaded": f"{listed}; a rank takes {decimal(offloaded)} of host memory and {threads} thread(s)"}
