"""How far apart two right answers may be."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.launcher.check.reference import Sums, Tensors, length

ROUNDING = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
"""The rounding allowed in a gradient, relative to its summands."""
SAME_INPUTS = 5e-5
"""The rounding of fp32 arithmetic on the very same gradients: the norm, the clipping and the optimizer."""
_NOISE = 4
"""The factor on the distance that plain PyTorch itself moves, in the run's precision and micro-batches."""
_FLOOR = 0.02
"""A tensor counts as at least this share of the whole gradient: one that is truly zero holds only noise."""


class Gap(NamedTuple):
    name: str
    distance: float
    allowed: float
    size: float

    @property
    def excess(self) -> float:
        """The distance over the allowed one: above 1 if the two differ."""
        if not math.isfinite(self.distance):
            return math.inf
        if self.allowed:
            return self.distance / self.allowed
        return math.inf if self.distance else 0.0

    def relative(self) -> tuple[float, float]:
        """The distance and the allowed one, as shares of the size."""
        size = max(self.size, self.allowed)
        if size == 0:
            size = 1.0
        return self.distance / size, self.allowed / size


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _noise(distance: float) -> float:
    return _NOISE * distance if math.isfinite(distance) else 0.0


def beyond_rounding(exact: Sums, rounded: Sums, dtype: torch.dtype) -> bool:
    """Whether plain PyTorch moves too far for that distance to be allowed as noise."""
    return abs(rounded.loss - exact.loss) > 10 * ROUNDING[dtype] * max(exact.loss_bulk, rounded.loss_bulk)


def loss(found: float, exact: Sums, rounded: Sums, dtype: torch.dtype) -> Gap:
    allowed = ROUNDING[dtype] / 4 * max(exact.loss_bulk, rounded.loss_bulk) + _noise(abs(rounded.loss - exact.loss))
    return Gap("", abs(found - exact.loss), allowed, abs(exact.loss))


def norm(found: float, exact: Sums, rounded: Sums, dtype: torch.dtype) -> Gap:
    allowed = ROUNDING[dtype] * exact.norm + _noise(_apart(exact, rounded))
    return Gap("", abs(found - exact.norm), allowed, exact.norm)


def _apart(exact: Sums, rounded: Sums) -> float:
    apart = math.hypot(*(length(rounded.gradients.get(name, 0.0) - g) for name, g in exact.gradients.items()))
    return max(apart, abs(rounded.norm - exact.norm))


def gradients(found: Tensors, scale: float, exact: Sums, rounded: Sums, dtype: torch.dtype) -> Iterator[Gap]:
    floor = _FLOOR * math.hypot(*exact.bulk.values())
    for name, gradient in found.items():
        if name not in exact.gradients:
            continue
        wanted = exact.gradients[name]
        bulk = rounded.bulk.get(name, 0.0)
        if not math.isfinite(bulk):
            bulk = exact.bulk[name]
        allowed = ROUNDING[dtype] * (floor + bulk) + _noise(length(rounded.gradients.get(name, wanted) - wanted))
        yield Gap(name, length(gradient / scale - wanted), allowed, length(wanted))


def change(name: str, before: Tensor, after: Tensor, wanted: Tensor, noise: float) -> Gap:
    """The gap in a weight's change, which is too small to see in the weight. Storing it may cost a last digit."""
    size = length(wanted)
    last_digit = torch.finfo(torch.float32).eps * length(before) if size else 0.0
    allowed = SAME_INPUTS * size + last_digit + _noise(noise)
    return Gap(name, length(after.double() - before - wanted), allowed, size)
