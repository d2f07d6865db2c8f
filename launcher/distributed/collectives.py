"""In-place collectives on one communicator: NCCL's own on GPUs, and faster forms on gloo.

The rules of torch and NCCL that this relies on:

- An asynchronous NCCL collective runs on its communicator's stream, after the work already queued on
  the current stream. So a gradient written before the call is complete when NCCL reads it.
- `Work.wait()` makes the current stream wait for the collective. It does not block the host.
- A call with `async_op=False` runs on the current stream.
- A buffer must not be written, freed or lent out again until its collective has been waited for.
  `Pending` holds the references, and callers reuse a buffer only after `wait()`.
- Several communicators may be busy at once only if every rank launches their collectives in the same
  order. Callers order them by bucket index, never by timing or by which parameters a rank used.
- Reduce-scatter and all-gather are in place when the short buffer is the rank's own slice of the long one.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.14 renames these two and deprecates the old names.
_reduce_scatter: Callable[..., Any] = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

Allocate = Callable[[int, torch.dtype], Tensor]
"""Makes a flat tensor of that many elements, with no values."""


class Pending:
    """A transfer under way. Its result may be read after `wait()`."""

    def __init__(
        self, works: Iterable[Any] = (), holds: Tensor | None = None, then: Callable[[], object] | None = None
    ) -> None:
        """`holds` is kept alive until the wait, and `then` runs after it."""
        self._works = [work for work in works if work is not None]
        self._holds = holds
        self._then = then

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        if self._then is not None:
            self._then()
        self._works = []
        self._holds = None
        self._then = None


class Group:
    """Some ranks and one communicator. With one rank every call does nothing."""

    def __init__(
        self, ranks: Sequence[int], world_rank: int, process_group: dist.ProcessGroup | None, in_order: bool
    ) -> None:
        self.ranks = tuple(ranks)
        self.rank = self.ranks.index(world_rank)
        self.size = len(self.ranks)
        self.process_group = process_group
        self._in_order = in_order
        self._options: dict[str, Any] = {"group": process_group, "async_op": not in_order}
        self._tag = 0

    def part(self, flat: Tensor) -> Tensor:
        """This rank's slice of a flat buffer."""
        return flat.view(self.size, -1)[self.rank]

    def all_reduce(self, tensor: Tensor) -> Pending:
        if self.size == 1:
            return Pending()
        return Pending([dist.all_reduce(tensor, **self._options)], tensor)

    def minimum(self, tensor: Tensor) -> Pending:
        """Leaves the least of the ranks' values in each element."""
        if self.size == 1:
            return Pending()
        return Pending([dist.all_reduce(tensor, dist.ReduceOp.MIN, **self._options)], tensor)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Pending:
        """Overwrites `tensor` with that of the group's rank `source`."""
        if self.size == 1:
            return Pending()
        return Pending([dist.broadcast(tensor, self.ranks[source], **self._options)], tensor)

    def all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Pending:
        """Sends each rank its slice of `sent`, and fills `received` with one from each. Sizes count rows."""
        if self.size == 1:
            received.copy_(sent)
            return Pending()
        return Pending([dist.all_to_all_single(received, sent, received_sizes, sent_sizes, **self._options)], sent)

    def reduce_scatter(self, flat: Tensor, allocate: Allocate | None = None) -> Pending:
        """Leaves the sum over ranks in this rank's slice of `flat`. On gloo, `allocate` makes the receive buffer."""
        if self.size == 1:
            return Pending()
        own = self.part(flat)
        if flat.device.type != "cpu":
            return Pending([_reduce_scatter(own, flat, **self._options)], flat)
        parts = flat.view(self.size, -1)
        received = self._receive_buffer(flat, allocate)

        def add_up() -> None:
            for part in received:
                own.add_(part)

        return self._exchange([parts[peer] for peer in self._peers()], list(received), add_up)

    def reduce_scatter_into(self, own: Tensor, flat: Tensor) -> Pending:
        """Fills `own` with the sum over ranks of this rank's slice of `flat`, which stays as it is."""
        if self.size == 1:
            own.copy_(flat)
            return Pending()
        if flat.device.type != "cpu":
            return Pending([_reduce_scatter(own, flat, **self._options)], flat)
        parts = flat.view(self.size, -1)
        received = [own, *flat.new_empty(self.size - 2, len(own))]

        def add_up() -> None:
            for part in (parts[self.rank], *received[1:]):
                own.add_(part)

        return self._exchange([parts[peer] for peer in self._peers()], received, add_up)

    def all_gather(self, flat: Tensor) -> Pending:
        """Fills `flat` with every rank's slice."""
        if self.size == 1:
            return Pending()
        own = self.part(flat)
        if flat.device.type != "cpu":
            return Pending([_all_gather(flat, own, **self._options)], flat)
        parts = flat.view(self.size, -1)
        return self._exchange([own] * (self.size - 1), [parts[peer] for peer in self._peers()])

    def receive_numel(self, numel: int) -> int:
        """The elements that gloo receives in a reduce-scatter of `numel`."""
        return numel // self.size * (self.size - 1)

    def _receive_buffer(self, flat: Tensor, allocate: Allocate | None) -> Tensor:
        numel = self.receive_numel(flat.numel())
        received = flat.new_empty(numel) if allocate is None else allocate(numel, flat.dtype)
        return received.view(self.size - 1, flat.numel() // self.size)

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]

    def _exchange(self, sends: list[Tensor], receives: list[Tensor], then: Callable[[], None] | None = None) -> Pending:
        """Sends one tensor to each peer, and receives one from each.

        gloo's own reduce-scatter and all-gather copy the whole buffer, and take two to three times as long.
        """
        self._tag = (self._tag + 1) % (1 << 30)
        works = []
        for peer, send, receive in zip(self._peers(), sends, receives, strict=True):
            works.append(dist.irecv(receive, self.ranks[peer], self.process_group, self._tag))
            works.append(dist.isend(send, self.ranks[peer], self.process_group, self._tag))
        pending = Pending(works, then=then)
        if self._in_order:
            pending.wait()
        return pending
