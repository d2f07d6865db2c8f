"""Running one rank's micro-batches through the model."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.engine.interface import Engine
from gacc.launcher.io.trace import phase
from gacc.launcher.model.root import Root
from gacc.launcher.task import Batch, has_method


class Runner(Protocol):
    def train(self, micro_batches: Sequence[MicroBatch], weight: Callable[[], Tensor]) -> dict[int, Tensor]:
        """Backpropagates each loss times `weight()`. Returns this rank's summed losses, by micro-batch."""

    def evaluate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """The sums that this rank adds to an evaluation."""

    def call(self, batch: Batch, method: str) -> Any:
        """What `method` of the task, or of the last pipeline stage, returns. None on the other stages."""


class Sequential:
    """Runs forward then backward for each micro-batch in turn, so activation memory does not grow with K."""

    def __init__(self, root: Root, engine: Engine) -> None:
        self._root = root
        self._engine = engine

    def train(self, micro_batches: Sequence[MicroBatch], weight: Callable[[], Tensor]) -> dict[int, Tensor]:
        losses = {}
        for index, micro_batch in enumerate(micro_batches):
            last = index == len(micro_batches) - 1
            if micro_batch.batch is None:
                self._engine.backward(None, None, last)
                continue
            with phase("forward"):
                loss = self._root(micro_batch.batch)
            with phase("backward"):
                self._engine.backward(loss, torch.zeros_like(loss) if micro_batch.filler else weight(), last)
            if not micro_batch.filler:
                losses[index] = loss.detach()
        return losses

    def evaluate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        if micro_batch.batch is None:
            return {}
        sums = {"eval_loss": self._root(micro_batch.batch)}
        if has_method(self._root.task, "metrics"):
            sums |= self._root(micro_batch.batch, "metrics")
        return {} if micro_batch.filler else sums

    def call(self, batch: Batch, method: str) -> Any:
        return self._root(batch, method)
