"""What a task that compares its model with another, as in preferences and distillation, asks of the launcher.

These abilities are internal. `supports` tells of them as of those in `abilities.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from gacc.launcher.task.protocol import Batch


class HasReference(Protocol):
    """For a loss that compares the model with the one that the run started from, which is not kept in memory.

    The launcher runs `log_probs` before training, and stores each value under its key in `batch["reference_keys"]`. It
    then gives each batch its own as `batch["reference"]`.
    """

    def log_probs(self, model: Any, batch: Batch) -> Tensor:
        """A number for each of the batch's keys. In a pipeline, the last stage has this method too."""

    def scored_batches(self, batch: Batch) -> Sequence[Batch]:
        """The batch, and any inside it that have keys of their own."""


class NeedsUpdateMean(Protocol):
    """For a loss that reads `batch["update_mean"]`: a sum over the whole update, divided by its terms."""

    def update_sum(self, batch: Batch, log_probs: Callable[[Batch], Tensor | None]) -> Tensor | float | None:
        """This micro-batch's part, which has no gradient. It is None where `log_probs` is: on an early stage."""


class HasFigures(Protocol):
    """For a loss that also gives sums to `batch["figures"]`, from which each update and evaluation gets more fields."""

    def summed_names(self) -> Sequence[str]: ...

    def figures(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """The fields, from each sum divided by the number of terms."""


class HasTeacher(Protocol):
    """For a loss that also runs a frozen model, which no checkpoint holds. See `launcher/model/frozen_teacher.py`."""

    def teacher_model(self, is_blank: bool) -> nn.Module:
        """Built as `model()` is. A blank one is for `gacc plan`, and reads no weights."""

    def teacher_flops(self, teacher: nn.Module) -> float:
        """The FLOPs of its forward for one token."""


class Figures:
    """Where a loss leaves the sums that `HasFigures` names. A batch has one only if it counts."""

    def __init__(self) -> None:
        self.sums: Mapping[str, Tensor] = {}

    @staticmethod
    def report(batch: Batch, sums: Mapping[str, Tensor]) -> None:
        figures: Any = batch.get("figures")
        if figures is not None:
            figures.sums = {name: total.detach().double() for name, total in sums.items()}
