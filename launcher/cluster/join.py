"""Turn a process into a rank: its device, its threads and its process groups."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from gacc.launcher.cluster import machine
from gacc.launcher.cluster.placement import Address, Placement
from gacc.launcher.cluster.world import World
from gacc.launcher.config.schema import Config

_HOST_TIMEOUT = timedelta(days=7)


def join(placement: Placement, config: Config, slack_s: float = 0) -> World:
    """Returns when every rank has called it. Call it before Triton is imported.

    Collectives time out `slack_s` after `launch.timeout_s`.
    """
    device = _take_device(placement, config)
    threads = machine.threads_for_rank(placement.local_size)
    # Alone, torch's own choice stands if it is lower: it leaves hyper-threads out.
    alone = placement.local_size == 1 and "OMP_NUM_THREADS" not in os.environ
    torch.set_num_threads(min(threads, torch.get_num_threads()) if alone else threads)
    machine.use_local_compiler_cache()
    if config.ops.backend == "triton" and device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    timeout = timedelta(seconds=config.launch.timeout_s + slack_s)
    host = _connect(placement, device, timeout) if placement.size > 1 else None
    return World(device, placement.rank, placement.size, placement.local_rank, placement.local_size, timeout, host)


def leave(world: World) -> None:
    """After a run that went well. It waits for the others, so that none sees a peer vanish."""
    if world.size > 1:
        dist.barrier(group=world.host)
        dist.destroy_process_group()
        # A gloo thread needs the GIL to free its last tensors, and aborts the process if Python is exiting.
        time.sleep(0.05)


def _take_device(placement: Placement, config: Config) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "auto" and visible == 0:
        return torch.device("cpu")
    device = torch.device("cuda", machine.device_index(placement.local_rank, visible))
    torch.cuda.set_device(device)
    return device


def _connect(placement: Placement, device: torch.device, timeout: timedelta) -> dist.ProcessGroup:
    if placement.local_size == placement.size:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    store: Store | None = None
    if isinstance(address := placement.store, Address):
        store = PrefixStore(address.prefix, TCPStore(address.host, address.port, timeout=timeout))
    elif placement.store is not None:
        store = FileStore(str(placement.store), placement.size)
        store.set_timeout(timeout)
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=placement.rank,
        world_size=placement.size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    host = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT)
    assert isinstance(host, dist.ProcessGroup)
    return host
