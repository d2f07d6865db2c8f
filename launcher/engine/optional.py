"""What an engine may have beyond `Engine`. gacc's own engines have these parts, and a user's own need not.

Ask with `isinstance(engine, LendsWeights)`. That takes microseconds, so ask once and keep the answer.
"""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from torch import nn

from gacc.launcher.engine.loans import Loans
from gacc.launcher.engine.watch import WeightWatch


@runtime_checkable
class BeginsUpdates(Protocol):
    def begin_update(self, loss_scale: float) -> None:
        """Is called before an update's first micro-batch."""


@runtime_checkable
class WatchesWeights(Protocol):
    """An engine without this part must itself handle weights that the user's code changes or replaces."""

    watch: WeightWatch


@runtime_checkable
class KeepsChanges(Protocol):
    def keep_changes(self) -> None:
        """Copies into the shards what the user's code wrote to the weights while they were gathered."""


@runtime_checkable
class LendsWeights(Protocol):
    """An engine that must gather a weight before a callback can read it."""

    loans: Loans


@runtime_checkable
class FindsStrangers(Protocol):
    @property
    def strangers(self) -> Mapping[int, nn.Parameter]:
        """By `id`, the parameters that a loss has depended on and that the engine does not train."""
