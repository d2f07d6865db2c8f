"""The base class of a backbone's pipeline stages."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.recipes.backbones.outputs import Outputs


class Stage(nn.Module, ABC):
    """Consecutive layers of a model. Its children, the model's own modules, tell the launcher what it holds."""

    @abstractmethod
    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        """The next stage's input. The first stage gets no `hidden`."""

    @abstractmethod
    def outputs(self, hidden: Tensor | None, batch: Batch) -> Outputs:
        """The model's outputs, from its last stage."""
