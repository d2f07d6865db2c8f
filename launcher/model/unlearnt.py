"""Telling from an embedding or a head which of its tokens training never reached.

Tokens that never occur all get the same gradient, or none. Weight decay then leaves their rows nearly equal, or nearly
zero, and without it they keep their random start. Tools that add a token give it zeros, noise or the mean row.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gacc.launcher.model.first_weights import WeightSource

NEAR = 0.1
"""Rows count as equal within this share of the usual distance from a row to the mean one."""
_SAMPLE = 64
"""The rows that stand for a table's usual ones."""
_SLICE = 1 << 22
"""The most elements that are read, or compared, at once."""


@dataclass
class Table:
    """The first `length` rows of the matrix `name` in `source`. It is never read whole."""

    source: WeightSource
    name: str
    length: int
    width: int

    @cached_property
    def spread(self) -> float:
        """The usual distance from a row to the mean one."""
        return float((self._sample - self._sample.mean(0)).square().sum(1).mean().sqrt())

    def unlearnt(self, ids: Sequence[int]) -> set[int]:
        """Those of `ids` whose row is nearly zero, the mean or another token's, or is noise among rows that are not."""
        if not ids:
            return set()
        rows = torch.cat([self._read(id, 1) for id in ids])
        distances, cosines = self._nearest(torch.cat([rows, self._sample]), [*ids, *self._sample_ids])
        own = slice(len(ids))
        found = torch.minimum(distances[own], rows.norm(dim=1)) <= NEAR * self.spread
        # A random direction has hardly ever a greater cosine than this with any of the rows. A learnt one has.
        chance = (math.sqrt(2 * math.log(self.length)) + 0.5) / math.sqrt(self.width)
        if cosines[len(ids) :].median() > chance:
            found |= cosines[own] <= chance
        return {id for id, is_unlearnt in zip(ids, found.tolist(), strict=True) if is_unlearnt}

    def _nearest(self, rows: Tensor, ids: list[int]) -> tuple[Tensor, Tensor]:
        """Each row's least distance from another or from the mean one, and its greatest cosine with another."""
        own, directions = torch.tensor(ids)[:, None], normalize(rows)
        distances = torch.full((len(ids),), math.inf)
        cosines = torch.full((len(ids),), -1.0)
        total = torch.zeros(self.width)
        for first, others in self._slices(max(_SLICE // max(self.width, len(ids)), 1)):
            is_itself = own == torch.arange(first, first + len(others))
            distances = distances.minimum(torch.cdist(rows, others).masked_fill(is_itself, math.inf).amin(1))
            cosines = cosines.maximum((directions @ normalize(others).T).masked_fill(is_itself, -1.0).amax(1))
            total += others.sum(0)
        return distances.minimum((rows - total / self.length).norm(dim=1)), cosines

    @cached_property
    def _sample_ids(self) -> list[int]:
        return sorted({(2 * place + 1) * self.length // (2 * _SAMPLE) for place in range(_SAMPLE)})

    @cached_property
    def _sample(self) -> Tensor:
        return torch.cat([self._read(id, 1) for id in self._sample_ids])

    def _slices(self, step: int) -> Iterator[tuple[int, Tensor]]:
        for first in range(0, self.length, step):
            yield first, self._read(first, min(step, self.length - first))

    def _read(self, first: int, count: int) -> Tensor:
        rows = torch.zeros(count, self.width)
        self.source.fill(self.name, first * self.width, rows.view(-1))
        return rows
