"""The reference of a mixture of experts with a balancing loss."""

from typing import cast

import torch
from torch import Tensor

from gacc.launcher.check.reference import Draws, Reference
from gacc.launcher.model import routing
from gacc.launcher.task.abilities import HasExperts


class BalancedReference(Reference):
    """A part of an update has its share of the balancing loss, given the assignments of all the update's samples."""

    def begin(self, draws: Draws) -> None:
        super().begin(draws)
        self._whole = list(draws)
        self._slopes: dict[bool, Tensor] = {}

    def loss(self, draws: Draws, rounded: bool = False) -> Tensor:
        with routing.recording() as recorded:
            loss = super().loss(draws, rounded)
        own = routing.balance_of(recorded)
        if own is None:
            return loss
        if rounded not in self._slopes:
            self._slopes[rounded] = self._slopes_of_whole(rounded)
        return loss + (self._slopes[rounded] * own.probabilities).sum().float()

    @torch.no_grad()
    def _slopes_of_whole(self, rounded: bool) -> Tensor:
        with routing.recording() as recorded:
            for draw in self._whole:
                self.forward([draw], rounded)
        whole = routing.balance_of(recorded)
        mixture = cast(HasExperts, self.task).expert_mixture()
        assert whole is not None and mixture is not None
        return whole.slopes() * mixture.balancing_weight * self.count(self._whole)
