"""What an engine may have beyond `Engine`. gacc's own engines have these parts, and a user's own need not.

Ask with `has_part(engine, LendsWeights)`. That takes microseconds, so ask once and keep the answer.
"""

import inspect
from collections.abc import Mapping
from typing import Protocol, TypeGuard, TypeVar

from torch import nn

from gacc.launcher.engine.loans import Loans
from gacc.launcher.engine.watch import WeightWatch

PartT = TypeVar("PartT")


def has_part(engine: object, part: type[PartT]) -> TypeGuard[PartT]:
    """Whether an engine has what one of the protocols below declares.

    `isinstance` would not do. From Python 3.12 on it misses the attributes that a wrapper passes on through
    `__getattr__`, and in a pipeline the engine is such a wrapper.
    """
    names = [*vars(part), *inspect.get_annotations(part)]
    return all(hasattr(engine, name) for name in names if not name.startswith("_"))


class BeginsUpdates(Protocol):
    def begin_update(self, loss_scale: float) -> None:
        """Is called before an update's first micro-batch."""


class WatchesWeights(Protocol):
    """An engine without this part must itself handle weights that the user's code changes or replaces."""

    watch: WeightWatch


class KeepsChanges(Protocol):
    def keep_changes(self) -> None:
        """Copies into the shards what the user's code wrote to the weights while they were gathered."""


class LendsWeights(Protocol):
    """An engine that must gather a weight before a callback can read it."""

    loans: Loans


class FindsStrangers(Protocol):
    @property
    def strangers(self) -> Mapping[int, nn.Parameter]:
        """By `id`, the parameters that a loss has depended on and that the engine does not train."""
