"""Where one rank's part of a split tensor lies in the whole tensor. Reading a manifest needs this, and no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

SplitAxis = Literal["tensor", "expert"]
"""The axes of the mesh along which ranks hold different parts of a tensor."""


class Runs(NamedTuple):
    """The elements of a flattened tensor that make up a part: `length` of them from `start` on, in each `stride`."""

    start: int
    length: int
    stride: int

    def whole_index(self, local_index: int) -> int:
        run, within = divmod(local_index, self.length)
        return run * self.stride + self.start + within

    def local_index(self, whole_index: int) -> int:
        """The number of the part's elements that come before that index."""
        run, within = divmod(whole_index, self.stride)
        return run * self.length + min(max(within - self.start, 0), self.length)

    def pairs(self, local: Tensor, local_offset: int, whole: Tensor, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same elements in a slice of the part, and in a slice of the whole tensor that covers it."""
        first_end = min(-local_offset % self.length, len(local))
        last_start = len(local) - (len(local) - first_end) % self.length
        for start, stop in (0, first_end), (first_end, last_start), (last_start, len(local)):
            if start < stop:
                width = min(stop - start, self.length)
                runs = local[start:stop].view(-1, width)
                rest = whole[self.whole_index(local_offset + start) - offset :]
                yield runs, rest.unfold(0, width, self.stride)[: len(runs)]


@dataclass(frozen=True)
class Placement:
    """One of the `parts` into which the ranks along `axis` cut a tensor of that `shape`, along `dim`.

    Only a first dimension may fail to divide evenly. The last part is then the shorter one.
    """

    axis: SplitAxis
    shape: tuple[int, ...]
    dim: int
    parts: int
    index: int
    groups: int = 1
    """`dim` has this many groups one after another, and each is cut. So are the blocks of a quantised matrix's rows."""

    @property
    def widest(self) -> int:
        """The most entries that any part has of one group."""
        return -(-self.shape[self.dim] // (self.groups * self.parts))

    @property
    def entries(self) -> range:
        """This part's entries along `dim`, in the first group."""
        start = self.index * self.widest
        return range(start, min(start + self.widest, self.shape[self.dim] // self.groups))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], len(self.entries) * self.groups, *self.shape[self.dim + 1 :])

    @property
    def run_count(self) -> int:
        """The number of contiguous ranges of the whole tensor that the part is made of."""
        return math.prod(self.shape[: self.dim]) * self.groups

    @property
    def runs(self) -> Runs:
        inner = math.prod(self.shape[self.dim + 1 :])
        stride = self.shape[self.dim] // self.groups * inner
        return Runs(self.entries.start * inner, len(self.entries) * inner, stride)

    def part_of(self, whole: Tensor) -> Tensor:
        """A copy of this part."""
        start, length, stride = self.runs
        return whole.reshape(-1, stride).narrow(1, start, length).reshape(self.local_shape).clone()
