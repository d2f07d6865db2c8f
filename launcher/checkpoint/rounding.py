"""Rounding weights to an export's dtype, and measuring how much of a LoRA run's change that loses."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gacc.launcher.checkpoint.lazy_state import LazyTensor
from gacc.launcher.errors import InputError
from gacc.launcher.model.parameters import DTYPES

_CHUNK = 1 << 20
"""Elements that are compared at once."""


def rounded(name: str, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor `name` in `dtype`. Refuses a finite value that would become infinite."""
    values = exact.to(dtype)
    if exact.itemsize == 1:  # fp8 has no `isfinite`, and fits any wider dtype.
        return values
    overflowed = values.isinf() & exact.isfinite()
    if overflowed.any():
        flag = next((short for short, each in DTYPES.items() if each == dtype), dtype)
        raise InputError(
            f"--dtype {flag} cannot hold {name}, which has the value {exact[overflowed][0]:.3g}. Use a wider dtype."
        )
    return values


def rounded_lazily(name: str, tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """A tensor that is `rounded` when it is read."""
    return LazyTensor(tensor.like.to(dtype), lambda: rounded(name, tensor.load(), dtype))


@dataclass
class RoundingLoss:
    dtype: str
    _sums: dict[str, Tensor] = field(default_factory=dict)
    """By weight: the values that changed, those that round back, and the squares of the change and of its error."""

    def add(self, name: str, base: Tensor, merged: Tensor) -> None:
        """Counts a weight. An export may read one several times."""
        sums = torch.zeros(4, dtype=torch.float64)
        for before, after in zip(base.flatten().split(_CHUNK), merged.flatten().split(_CHUNK), strict=True):
            change = after - before
            kept = after.to(DTYPES[self.dtype]).float() - before.to(DTYPES[self.dtype]).float()
            is_changed = change != 0
            is_undone = is_changed & (kept == 0)
            terms = is_changed, is_undone, change.square(), (kept - change).square()
            sums += torch.stack([term.sum(dtype=torch.float64) for term in terms])
        self._sums[name] = sums

    def message(self) -> str | None:
        """None if nothing is lost."""
        changed, undone, change, error = sum(self._sums.values(), torch.zeros(4)).tolist()
        if not error:
            return None
        return (
            f"--dtype {self.dtype} rounds {undone / changed:.0%} of the adapted weights back to the base model's. The "
            f"rounding error is {math.sqrt(error / change):.0%} of the adapter's change, by norm. To keep all of it, "
            "export with --dtype fp32 and load that in fp32, or export with --adapter."
        )
