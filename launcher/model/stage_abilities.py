"""What the last stage module of a pipeline may do beyond its `forward`. Each method takes the place of the task's."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor, nn

from gacc.launcher.task import Batch, has_method
from gacc.launcher.task.abilities import HasMetrics, PredictsTokens, supports


class StageEncodes(Protocol):
    def encode(self, hidden: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        """The rows for `batch_loss`. Without this method, `forward` returns them."""


class StageHasMetrics(Protocol):
    def metrics(self, hidden: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        """More sums, which evaluation divides by `count`."""


class StagePredicts(Protocol):
    def predict(self, hidden: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        """The rows for the task's `score`."""


class StagePredictsTokens(Protocol):
    def next_tokens(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The likeliest token ids."""


def gives_metrics(stage_module: nn.Module | None, task: object) -> bool:
    return supports(stage_module, StageHasMetrics) and not _declines(task, HasMetrics)


def gives_next_tokens(stage_module: nn.Module | None, task: object) -> bool:
    return supports(stage_module, StagePredictsTokens) and not _declines(task, PredictsTokens)


def _declines(task: object, ability: type) -> bool:
    """Whether a `Composed` task says that it lacks an ability. Its stages have the method all the same.

    Any other task may give the method to its last stage alone.
    """
    return has_method(task, "has_ability") and not task.has_ability(ability)
