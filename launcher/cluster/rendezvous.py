"""How the tasks of an `srun` find each other.

The first opens a store on a free port, and leaves its address in a file named by the job and step. No task guesses a
port, so two jobs on one node never join each other.
"""

import contextlib
import ipaddress
import json
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed import TCPStore

from gacc.launcher.cluster import slurm
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.io.files import write_atomically


def open_store(step: slurm.Step, address_file: Path, wait: timedelta) -> TCPStore:
    address = _own_address(step)
    listener = _listen(address)
    port = listener.getsockname()[1]
    store = TCPStore(
        address, port, is_master=True, timeout=wait, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    try:
        write_atomically(address_file, json.dumps([address, port]))
    except OSError as error:
        raise InputError(f"Cannot write in {address_file.parent}: {error.strerror}. Set another run.dir.") from None
    return store


def connect(address_file: Path, wait: timedelta) -> TCPStore:
    deadline = time.monotonic() + wait.total_seconds()
    while not _is_listed(address_file):
        if time.monotonic() > deadline:
            raise GaccError(
                f"srun's first task left no address in {address_file.parent} in {wait.total_seconds():g} seconds. "
                "It has failed, or that folder is not on a file system that all nodes share: see run.dir."
            )
        time.sleep(0.1)
    address, port = json.loads(address_file.read_text())
    try:
        return TCPStore(address, port, timeout=wait)
    except dist.DistError:
        raise GaccError(
            f"Cannot reach srun's first task at {address}, port {port}. "
            "Set MASTER_ADDR to an address of its node that the others reach, or MASTER_PORT to an open port."
        ) from None


def _own_address(step: slurm.Step) -> str:
    if step.nodes == 1:
        return "127.0.0.1"
    return os.environ.get("MASTER_ADDR") or slurm.node_address()


def _is_listed(path: Path) -> bool:
    """Whether a path exists, by listing its parent. NFS would remember that the name itself was missing."""
    return (path.parent.exists() or _is_listed(path.parent)) and path in path.parent.iterdir()


def _listen(address: str) -> socket.socket:
    try:
        family, _, _, _, (ip, *_) = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM)[0]
        # Many machines resolve their own name to loopback, while the other nodes get the real address.
        interface = "" if ip != address and ipaddress.ip_address(ip).is_loopback else str(ip)
        wanted = os.environ.get("MASTER_PORT", "")
        if wanted.isdecimal():
            with contextlib.suppress(OSError, OverflowError):
                return socket.create_server((interface, int(wanted)), family=family)
        return socket.create_server((interface, 0), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address}: {error.strerror}. Set MASTER_ADDR to an address of the job's first node."
        ) from None
