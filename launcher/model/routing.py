"""What the routers of a mixture of experts did in a forward, and the balancing loss that follows from it.

With E experts, that loss is E x the sum over the experts of their assignments a row, times their mean probability. A
row is one token in one layer. The assignments have no gradient, so once those of a whole update are known, the loss is
a sum over its rows, and each micro-batch can take its own part.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Balance(NamedTuple):
    """The sums that the balancing loss is made of, over some rows."""

    assignments: Tensor
    """How many rows chose each expert."""
    probabilities: Tensor
    """Each expert's summed probability."""
    rows: Tensor

    @classmethod
    def total(cls, parts: Iterable["Balance"]) -> "Balance":
        return cls(*(torch.stack(each).sum(0) for each in zip(*parts, strict=True)))

    def slopes(self) -> Tensor:
        """The loss's gradient for `probabilities`, which is also that for the probabilities of any part of the rows."""
        return len(self.assignments) * self.assignments.double() / self.rows.double().clamp(min=1).square()

    def loss(self) -> Tensor:
        return (self.slopes() * self.probabilities).sum().float()


class Routed(NamedTuple):
    """One forward's routing, with padding left out."""

    loads: Mapping[int, Tensor]
    """The tokens that each expert ran on, by the layer's number among those with experts."""
    balance: Balance | None
    """None if there is no balancing loss, or no router in this part of the model."""


_recorded: list[Routed] | None = None


@contextlib.contextmanager
def recording() -> Iterator[list[Routed]]:
    """Collects what the forwards in it have routed. Whoever does that also adds their balancing loss."""
    global _recorded
    before = _recorded
    _recorded = []
    try:
        yield _recorded
    finally:
        _recorded = before


def is_recording() -> bool:
    return _recorded is not None


def record(routed: Routed) -> None:
    if _recorded is not None:
        _recorded.append(routed)


def balance_of(recorded: Iterable[Routed]) -> Balance | None:
    parts = [routed.balance for routed in recorded if routed.balance is not None]
    return Balance.total(parts) if parts else None
