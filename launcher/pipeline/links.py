"""Activations and gradients between neighbouring stages."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MAX_DIMENSIONS = 8
_NEXT = 1
_PREVIOUS = -1


class _Outgoing(NamedTuple):
    """A send that has not started yet."""

    tensor: Tensor
    peer: int


class Links:
    """Sends and receives between neighbouring stages.

    A send waits for the next receive. If that is from the same neighbour the two go as one batch,
    because in 1F1B they cross, and NCCL would leave each stage waiting in its own send.

    An activation's shape goes ahead of it between the hosts, so shapes may change and no GPU is waited for.
    """

    def __init__(self, world: World, pipe: Group) -> None:
        self._world = world
        self._pipe = pipe
        self._outgoing: _Outgoing | None = None
        self._headers: list[dist.Work | None] = []
        self._connect()

    def _connect(self) -> None:
        """Opens every link at the start.

        NCCL needs all the ranks of a group in its first operation. It opens each direction between two ranks
        at its first use, and fails if one of them opens both in a batch while the other opens only one."""
        token = torch.zeros(1, device=self._world.device)
        self._pipe.all_reduce(token).wait()
        for step in (_NEXT, _PREVIOUS):
            if 0 <= self._pipe.rank - step < self._pipe.size:
                self._receive(token, self._peer(-step))
            if 0 <= self._pipe.rank + step < self._pipe.size:
                self._send(token, self._peer(step))
                self.flush()

    def send_forward(self, hidden: object) -> None:
        if not isinstance(hidden, Tensor):
            raise self._cannot_send(type(hidden).__name__)
        if hidden.dtype not in _DTYPES or hidden.dim() > _MAX_DIMENSIONS:
            raise self._cannot_send(f"a {hidden.dim()}-D {hidden.dtype} tensor")
        peer = self._peer(_NEXT)
        padding = [0] * (_MAX_DIMENSIONS - hidden.dim())
        header = torch.tensor([_DTYPES.index(hidden.dtype), hidden.dim(), *hidden.shape, *padding])
        self._headers.append(dist.isend(header, peer, self._world.host))
        self._send(hidden, peer)

    def _cannot_send(self, found: str) -> InputError:
        return InputError(f"Pipeline stage {self._pipe.rank} returned {found}. Return one floating-point tensor.")

    def send_backward(self, gradient: Tensor) -> None:
        self._send(gradient, self._peer(_PREVIOUS))

    def receive_forward(self) -> Tensor:
        peer = self._peer(_PREVIOUS)
        self._flush_unless_to(peer)
        header = torch.empty(2 + _MAX_DIMENSIONS, dtype=torch.int64)
        dist.recv(header, peer, self._world.host)
        dtype, dimensions, *shape = header.tolist()
        hidden = torch.empty(shape[:dimensions], dtype=_DTYPES[dtype], device=self._world.device)
        return self._receive(hidden, peer)

    def receive_backward(self, output: Tensor) -> Tensor:
        peer = self._peer(_NEXT)
        self._flush_unless_to(peer)
        return self._receive(torch.empty_like(output, memory_format=torch.contiguous_format), peer)

    def flush(self) -> None:
        """Completes the send that is waiting, if there is one."""
        self._exchange([])

    def finish(self) -> None:
        self.flush()
        for header in self._headers:
            if header is not None:
                header.wait()
        self._headers.clear()

    def _peer(self, step: int) -> int:
        return self._pipe.ranks[self._pipe.rank + step]

    def _send(self, tensor: Tensor, peer: int) -> None:
        self.flush()
        self._outgoing = _Outgoing(tensor.detach().contiguous(), peer)

    def _flush_unless_to(self, peer: int) -> None:
        if self._outgoing is not None and self._outgoing.peer != peer:
            self.flush()

    def _receive(self, tensor: Tensor, peer: int) -> Tensor:
        self._exchange([dist.P2POp(dist.irecv, tensor, peer, self._pipe.process_group)])
        return tensor

    def _exchange(self, operations: list[dist.P2POp]) -> None:
        if self._outgoing is not None:
            tensor, peer = self._outgoing
            operations.insert(0, dist.P2POp(dist.isend, tensor, peer, self._pipe.process_group))
        if not operations:
            return
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        self._outgoing = None
