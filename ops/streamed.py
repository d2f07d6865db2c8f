"""The optimizer's passes on the host, for gradients and working weights that are on the device.

The pieces go in chunks through two slots of pinned memory. While the host updates one chunk, the next one's gradients
come down and the last one's weights go up. A pass returns when all its copies are complete.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.ops.layout import round_up
from gacc.ops.link import Arrival, HostLink
from gacc.ops.shard import Adam, Backend, Passes, Piece, Rule, Update

CHUNK = 1 << 23
"""The most elements in a chunk."""
SLOTS = 2
HOST = torch.device("cpu")


class _Part(NamedTuple):
    """At most a chunk of one piece."""

    own: Piece
    """With its gradient and its working weights on the device."""
    staged: Piece
    """With those in a slot. It has no working weights in fp32, where the master itself goes up."""

    @property
    def new_weights(self) -> Tensor:
        return self.staged.master if self.staged.weight is None else self.staged.weight

    def round_master(self) -> None:
        if self.staged.weight is not None:
            self.staged.weight.copy_(self.staged.master)


class _Chunk(NamedTuple):
    parts: list[_Part]
    passes: Passes

    def parts_in(self, names: Collection[str]) -> list[_Part]:
        return [part for part in self.parts if part.own.name in names]


def _cut(piece: Piece) -> Iterator[Piece]:
    """Cuts at multiples of a chunk from the piece's start. Pipeline stages that share a tensor then round it alike."""
    for start in range(0, len(piece.master), CHUNK):
        place = slice(start, start + CHUNK)
        moments = {kind: moment[place] for kind, moment in piece.moments.items()}
        tensors = piece.grad[place], piece.master[place], _weight_of(piece)[place]
        yield Piece(piece.name, piece.offset + start, *tensors, moments, piece.spec)


def _pack(pieces: Iterable[Piece]) -> list[list[tuple[slice, Piece]]]:
    """For each chunk, its slices of the pieces and their places in a slot."""
    chunks: list[list[tuple[slice, Piece]]] = []
    filled = CHUNK
    # The longest first: a compiled pass decides by its first tensor whether threads are worth starting.
    for piece in sorted(pieces, key=lambda piece: -len(piece.master)):
        for part in _cut(piece):
            length = len(part.master)
            if filled + length > CHUNK:
                chunks.append([])
                filled = 0
            chunks[-1].append((slice(filled, filled + length), part))
            filled += round_up(length)
    return chunks


class StreamedPasses:
    def __init__(
        self,
        pieces: Sequence[Piece],
        rules: Mapping[str, Rule],
        link: HostLink,
        on_device: Backend,
        on_host: Backend,
    ) -> None:
        """The device's back end takes the gradient's norm, and the host's does all else."""
        self._link = link
        self._names = frozenset(rules)
        gradients = [Piece(piece.name, piece.offset, piece.grad, piece.grad) for piece in pieces]
        self._norms = on_device(gradients, rules, link.device)

        packed = _pack(pieces)
        length = max((round_up(chunk[-1][0].stop) for chunk in packed), default=0)

        def slots(dtypes: set[torch.dtype]) -> dict[torch.dtype, list[Tensor]]:
            return {dtype: link.vectors([length] * SLOTS, dtype) for dtype in dtypes}

        grad_slots = slots({piece.grad.dtype for piece in pieces})
        weight_slots = slots({piece.dtypes[1] for piece in pieces} - {torch.float32})
        self._chunks: list[_Chunk] = []
        for number, chunk in enumerate(packed):
            slot = number % SLOTS
            parts = []
            for place, own in chunk:
                grad_dtype, weight_dtype = own.dtypes
                weight = None if weight_dtype == torch.float32 else weight_slots[weight_dtype][slot][place]
                parts.append(_Part(own, replace(own, grad=grad_slots[grad_dtype][slot][place], weight=weight)))
            self._chunks.append(_Chunk(parts, on_host([part.staged for part in parts], rules, HOST)))

    def _stream(self, work: Callable[[_Chunk], object], grads: Collection[str], weights: Collection[str]) -> None:
        """Runs `work` on each chunk. The named tensors' `grads` come down before, and their `weights` go up after."""
        link = self._link

        def fetch(chunk: _Chunk) -> Arrival:
            return link.down.copy((part.staged.grad, part.own.grad) for part in chunk.parts_in(grads))

        def send(chunk: _Chunk) -> Arrival:
            return link.up.copy((_weight_of(part.own), part.new_weights) for part in chunk.parts_in(weights))

        link.wait()
        arriving = deque(map(fetch, self._chunks[:SLOTS]))
        leaving: deque[Arrival] = deque()
        for number, chunk in enumerate(self._chunks):
            arriving.popleft().synchronize()
            if len(leaving) == SLOTS:  # This chunk's slot still has the weights of an earlier one.
                leaving.popleft().synchronize()
            work(chunk)
            leaving.append(send(chunk))
            if number + SLOTS < len(self._chunks):
                arriving.append(fetch(self._chunks[number + SLOTS]))
        for arrival in leaving:
            arrival.synchronize()

    def grad_norms(self, grad_scale: float) -> Tensor:
        return self._norms.grad_norms(grad_scale)

    def adamw(self, adam: Adam, used: frozenset[str]) -> None:
        self._stream(lambda chunk: chunk.passes.adamw(adam, used), grads=used, weights=used)

    def lamb_moments(self, adam: Adam, used: frozenset[str], master_norm: bool) -> Tensor:
        squares = torch.zeros(2, len(self._names), dtype=torch.float64, device=HOST)

        def measure(chunk: _Chunk) -> None:
            if not master_norm:
                for part in chunk.parts_in(used):
                    part.round_master()
            squares.add_(chunk.passes.lamb_moments(adam, used, master_norm))

        self._stream(measure, grads=used, weights=())
        return squares.to(self._link.device)  # Where the ranks can sum them.

    def lamb_apply(self, adam: Adam, used: frozenset[str], ratios: Tensor) -> None:
        on_host = ratios.to(HOST)
        # The gradients come down again, since a compiled back end advances the moments only in this pass.
        self._stream(lambda chunk: chunk.passes.lamb_apply(adam, used, on_host), grads=used, weights=used)

    def sgd(self, update: Update, momentum: float, decay: float) -> None:
        self._stream(lambda chunk: chunk.passes.sgd(update, momentum, decay), grads=update.used, weights=update.used)

    def write_weights(self) -> None:
        """Gives all the working weights their masters' values."""

        def round_masters(chunk: _Chunk) -> None:
            for part in chunk.parts:
                part.round_master()

        self._stream(round_masters, grads=(), weights=self._names)


def _weight_of(piece: Piece) -> Tensor:
    assert piece.weight is not None
    return piece.weight
