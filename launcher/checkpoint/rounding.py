"""How much of what LoRA changed is lost when the merged weights are rounded to 16 bits."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gacc.launcher.model.parameters import DTYPES

_CHUNK = 1 << 20
"""Elements that are compared at once."""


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
            terms = change != 0, (change != 0) & (kept == 0), change.square(), (kept - change).square()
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
