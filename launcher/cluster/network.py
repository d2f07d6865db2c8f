"""Which ranks share a machine, and the network interface that they offer to the others."""

import ipaddress
import json
import os
import socket
import sys

import psutil
from torch.distributed import Store


def keep_to_loopback() -> None:
    """Keeps a one-machine job on the loopback interface, unless the user named another."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")


def introduce(store: Store, master: str, rank: int, size: int) -> int:
    """Exchanges the ranks' addresses, and picks gloo's interface if need be. Returns the ranks on this machine.

    gloo offers its peers the address of the host's name, which many systems set to 127.0.1.1. The interface that
    reaches the master serves instead. On the master that is loopback, so it takes the one that the others reach.
    """
    own_address, master_address = _route(master)
    store.set(f"machine/{rank}", json.dumps([socket.gethostname(), master_address]))
    machines = [json.loads(answer) for answer in store.multi_get([f"machine/{each}" for each in range(size)])]
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        _choose_interface([own_address, *(address for _, address in machines)])
    return sum(host == socket.gethostname() for host, _ in machines)


def _choose_interface(candidates: list[str]) -> None:
    """Gives gloo the first interface here with one of these addresses, unless the host's own name will do."""
    _, address_of_name = _route(socket.gethostname())
    if _is_public(address_of_name):
        return
    for address in filter(_is_public, candidates):
        if interface := _interface(address):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return


def _route(host: str) -> tuple[str, str]:
    """This machine's address on the way to `host`, and that of `host`. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], str(address[0])
    except OSError:
        return "", ""


def _is_public(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _interface(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return None
