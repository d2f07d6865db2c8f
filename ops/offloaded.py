"""The shard of a rank whose masters and optimizer state are in host memory.

An optimizer reaches that state in one of three ways:

- The fused passes run on the host, a chunk at a time: see `streamed.py`.
- Work on whole tensors stays on the device, which borrows each round's state through the `Link`.
- A user's own `step` may use any tensor of any piece at any time, so it gets a shard that is all on the host.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

import torch
from torch import Tensor

from gacc.ops.layout import TensorSpec
from gacc.ops.link import HostLink
from gacc.ops.optimizers import AdamW, Lamb, Muon, Optimizer, Sgd, moments_of, whole_costs
from gacc.ops.shard import Backend, Piece, Rule, Shard, allocate_moments
from gacc.ops.streamed import CHUNK, HOST, SLOTS, StreamedPasses
from gacc.ops.torch_optimizer import TorchOptimizer
from gacc.ops.whole import Ranks, Visit, WholeTensors, Work

_STREAMED_STEPS = AdamW.step, Lamb.step, Muon.step, Sgd.step, TorchOptimizer.step
"""These reach the pieces only through the passes and the link."""


def is_streamed(optimizer: Optimizer) -> bool:
    """Whether an optimizer does without a host copy of the whole gradient. A subclass does if it inherits `step`."""
    return getattr(optimizer.step, "__func__", None) in _STREAMED_STEPS


def staging_bytes(optimizer: Optimizer, elements: Mapping[torch.dtype, int], grad_dtype: torch.dtype) -> int:
    """The host memory for a rank's gradients and weights, given the `elements` of each working dtype that it owns."""
    total = sum(elements.values())
    rounded = {dtype: count for dtype, count in elements.items() if dtype != torch.float32}
    slots = SLOTS * min(total, CHUNK) * sum(dtype.itemsize for dtype in (grad_dtype, *rounded))
    if is_streamed(optimizer):
        return slots
    return slots + total * grad_dtype.itemsize + sum(dtype.itemsize * count for dtype, count in rounded.items())


class OffloadedShard(Shard):
    """Its pieces have their masters and moments on the host, and their gradients and working weights on the device."""

    def __init__(
        self,
        optimizer: Optimizer,
        pieces: Sequence[Piece],
        tensors: Sequence[TensorSpec],
        rules: Mapping[str, Rule],
        backends: tuple[Backend, Backend],
        device: torch.device,
        sum_across: Callable[[Tensor], object],
        ranks: Ranks | None = None,
    ) -> None:
        """`backends` are the device's and the host's."""
        if ranks is None:
            ranks = Ranks.alone(pieces)
        link = HostLink(device)
        costs = whole_costs(optimizer, tensors)
        moments = {tensor.name: moments_of(optimizer, tensor) for tensor in tensors}
        allocate_moments(pieces, moments, link)
        passes = StreamedPasses(pieces, rules, link, *backends)
        whole = WholeTensors(costs, pieces, ranks, device, link)
        super().__init__(pieces, rules, moments, lambda *_: passes, device, sum_across, whole)
        self.link: HostLink = link
        self._streamed = passes
        self._on_host: Shard | None = None
        if not is_streamed(optimizer):
            copies = _with_host_copies(pieces, link)
            from_host = _WholeFromHost(costs, copies, ranks, device)
            self._on_host = Shard(copies, rules, moments, backends[1], HOST, self._sum_from_host, from_host)

    def write_weights(self) -> None:
        self._streamed.write_weights()

    @contextlib.contextmanager
    def updating(self) -> Iterator[Shard]:
        if self._on_host is None:
            yield self
            self.link.wait()
            return
        inputs = []
        results = []
        for piece, copy in zip(self.pieces, self._on_host.pieces, strict=True):
            assert piece.weight is not None
            inputs.append((copy.grad, piece.grad))
            if copy.weight is not None:
                inputs.append((copy.weight, piece.weight))
            results.append((piece.weight, copy.master if copy.weight is None else copy.weight))
        self.link.down.copy(inputs).synchronize()
        yield self._on_host
        self.link.up.copy(results).synchronize()

    def _sum_from_host(self, vector: Tensor) -> None:
        """NCCL takes no host tensor."""
        on_device = vector.to(self.device, copy=True)
        self.sum_across(on_device)
        vector.copy_(on_device)


def _with_host_copies(pieces: Sequence[Piece], link: HostLink) -> list[Piece]:
    """The pieces with room on the host for their gradients, and for their working weights unless those are fp32."""
    copies = []
    for grad_dtype, weight_dtype in dict.fromkeys(piece.dtypes for piece in pieces):
        places = [place for place, piece in enumerate(pieces) if piece.dtypes == (grad_dtype, weight_dtype)]
        lengths = [len(pieces[place].master) for place in places]
        grads = link.vectors(lengths, grad_dtype)
        weights = [None] * len(places) if weight_dtype == torch.float32 else link.vectors(lengths, weight_dtype)
        for place, grad, weight in zip(places, grads, weights, strict=True):
            copies.append((place, replace(pieces[place], grad=grad, weight=weight)))
    return [copy for _, copy in sorted(copies, key=lambda pair: pair[0])]


class _WholeFromHost(WholeTensors):
    """Reads and writes the pieces on the host. The whole tensors travel and are worked on by the device."""

    def apply(self, used: Set[str], dtype: torch.dtype, reads: Sequence[Visit], work: Work, write: Visit) -> None:
        def read_on_host(read: Visit) -> Visit:
            def visit(pieces: Sequence[Piece], out: Tensor) -> None:
                values = torch.empty_like(out, device=HOST)
                read(pieces, values)
                out.copy_(values)

            return visit

        def write_on_host(pieces: Sequence[Piece], results: Tensor) -> None:
            write(pieces, results.to(HOST, copy=True))

        super().apply(used, dtype, [read_on_host(read) for read in reads], work, write_on_host)
