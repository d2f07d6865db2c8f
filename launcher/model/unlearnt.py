"""Telling from an embedding or a head which of its tokens training never reached.

Tokens that never occur all get the same gradient, or none. Weight decay then leaves their rows nearly equal, or nearly
zero. Without it they keep their random start, and in a head they all move from there by the same step. Tools that add
a token give it zeros, noise or the mean row.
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
_CROWD = 8
"""The nearest rows that a row is compared with, to tell whether all of them are noise around one point."""
_CROWD_RADIUS = 0.4
"""The most of such noise, as a share of the usual distance to the mean row. Rare learnt tokens have about 0.7."""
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
        squared_distances = (self._sample - self._sample.mean(0)).square().sum(1)
        return float(squared_distances.mean().sqrt())

    def unlearnt(self, ids: Sequence[int]) -> set[int]:
        """Those of `ids` whose row is nearly zero, the mean or another token's, or is noise among rows that are not."""
        if not ids:
            return set()
        rows = torch.cat([self._rows(ids), self._sample])
        neighbours, cosines, mean = self._scan(rows, [*ids, *self._sample_ids])
        crowds = [self._rows(each) for each in neighbours.tolist()]
        is_in_a_crowd = torch.tensor([self._is_in_a_crowd(row, crowd) for row, crowd in zip(rows, crowds, strict=True)])

        nearest = torch.stack([crowd[0] for crowd in crowds])
        # The distance to zero, to the mean row or to the nearest other row, whichever is least.
        distances = torch.stack([rows, rows - mean, rows - nearest]).norm(dim=2).amin(0)
        found = is_in_a_crowd | (distances <= NEAR * self.spread)

        # A random direction has hardly ever a greater cosine than this with any of the rows. A learnt one has.
        chance = (math.sqrt(2 * math.log(self.length)) + 0.5) / math.sqrt(self.width)
        has_relatives = (cosines > chance) & ~found
        is_usual_to_have_relatives = has_relatives[len(ids) :].float().mean() > 0.5
        if is_usual_to_have_relatives:
            found |= cosines <= chance
        verdicts = found[: len(ids)].tolist()
        return {token for token, is_unlearnt in zip(ids, verdicts, strict=True) if is_unlearnt}

    def _is_in_a_crowd(self, row: Tensor, crowd: Tensor) -> bool:
        """Whether a row and its nearest ones are small noise around one point, and so all equally far apart."""
        if len(crowd) < _CROWD:
            return False
        squares = torch.pdist(crowd).square()
        usual = squares.mean()
        deviation = usual * math.sqrt(2 / self.width)  # That of a squared distance between draws of normal noise.
        is_small = (usual / 2).sqrt() <= _CROWD_RADIUS * self.spread
        is_noise = squares.std() <= 2 * deviation
        belongs = (crowd - row).square().sum(1).mean() <= usual + 3 * deviation
        return bool(is_small and is_noise and belongs)

    def _scan(self, rows: Tensor, ids: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The ids of each row's nearest others, in order; its greatest cosine with another; and the mean row."""
        own = torch.tensor(ids)[:, None]
        directions = normalize(rows)
        count = max(min(_CROWD, self.length - 1), 1)
        distances = torch.full((len(ids), count), math.inf)
        neighbours = own.expand(-1, count)
        cosines = torch.full((len(ids),), -1.0)
        total = torch.zeros(self.width)
        rows_at_once = max(_SLICE // max(self.width, len(ids)), 1)
        for first, others in self._slices(rows_at_once):
            other_ids = torch.arange(first, first + len(others)).expand(len(ids), -1)
            is_itself = own == other_ids
            to_others = torch.cdist(rows, others).masked_fill(is_itself, math.inf)
            distances, places = torch.cat([distances, to_others], 1).topk(count, largest=False)
            neighbours = torch.cat([neighbours, other_ids], 1).gather(1, places)
            with_others = (directions @ normalize(others).T).masked_fill(is_itself, -1.0)
            cosines = cosines.maximum(with_others.amax(1))
            total += others.sum(0)
        return neighbours, cosines, total / self.length

    @cached_property
    def _sample_ids(self) -> list[int]:
        """Ids that are spread evenly over the table."""
        return sorted({(2 * place + 1) * self.length // (2 * _SAMPLE) for place in range(_SAMPLE)})

    @cached_property
    def _sample(self) -> Tensor:
        return self._rows(self._sample_ids)

    def _rows(self, ids: Sequence[int]) -> Tensor:
        return torch.cat([self._read(token, 1) for token in ids])

    def _slices(self, step: int) -> Iterator[tuple[int, Tensor]]:
        for first in range(0, self.length, step):
            yield first, self._read(first, min(step, self.length - first))

    def _read(self, first: int, count: int) -> Tensor:
        rows = torch.zeros(count, self.width)
        self.source.fill(self.name, first * self.width, rows.view(-1))
        return rows
