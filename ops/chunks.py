"""Cutting packed sequences into chunks, for a recurrence that takes one chunk of every sequence at each step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gacc.ops.pinned import to_device


@dataclass(frozen=True, eq=False)
class Chunks:
    """The first chunks of all the sequences, then the second chunks, and so on.

    Within a step the longest sequence comes first, so those that go on to the next step lead. A sequence's last chunk
    is filled up with copies of its last token, which no token of a causal layer sees.
    """

    size: int
    counts: Sequence[int]
    """The number of chunks in each step."""
    tokens: Tensor
    """The token in each slot, [chunks x size]."""
    is_real: Tensor
    """Whether a slot is more than filling, [chunks x size]."""
    slots: Tensor
    """Each token's slot."""

    @classmethod
    def of(cls, lengths: Sequence[int], size: int, device: torch.device) -> "Chunks":
        """It is worked out on the host, which does not wait for the device."""
        counts, firsts, lasts = _layout(tuple(lengths), size)
        wanted = torch.tensor(firsts)[:, None] + torch.arange(size)
        tokens = wanted.minimum(torch.tensor(lasts)[:, None]).flatten()
        is_real = tokens == wanted.flatten()
        slots = torch.empty(sum(lengths), dtype=torch.int64)
        slots.scatter_reduce_(0, tokens, torch.arange(len(tokens)), "amin", include_self=False)
        return cls(size, counts, *(to_device(each, device) for each in (tokens, is_real, slots)))

    def gather(self, x: Tensor) -> Tensor:
        """[tokens, heads, ...] as [chunks, heads, size, ...], with the strides of a transpose."""
        return torch.unflatten(x.index_select(0, self.tokens), 0, (-1, self.size)).transpose(1, 2)

    def scatter(self, x: Tensor) -> Tensor:
        """[chunks, heads, size, ...] as [tokens, heads, ...]."""
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.slots)


@functools.lru_cache(maxsize=4)
def _layout(lengths: tuple[int, ...], size: int) -> tuple[list[int], list[int], list[int]]:
    """The number of chunks in each step, each chunk's first token, and the last token of its sequence."""
    spans = []
    start = 0
    for length in lengths:
        spans.append((start, start + length))
        start += length
    spans.sort(key=lambda span: span[0] - span[1])
    counts = []
    firsts = []
    lasts = []
    for offset in range(0, max(lengths), size):
        spans = [(start, end) for start, end in spans if start + offset < end]
        counts.append(len(spans))
        firsts += [start + offset for start, _ in spans]
        lasts += [end - 1 for _, end in spans]
    return counts, firsts, lasts
