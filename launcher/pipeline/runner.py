"""One stage's part in an update. The accumulation steps are the micro-batches that fill the pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.mesh import Mesh
from gacc.launcher.engine.interface import Engine
from gacc.launcher.io.trace import phase
from gacc.launcher.model.root import Root, as_loss, as_metrics
from gacc.launcher.pipeline.links import Links
from gacc.launcher.strategies.pipeline import Pipeline
from gacc.launcher.strategies.runner import Forward, call_root, loss_of
from gacc.launcher.task import has_method


class Pipelined:
    """The runner of one stage. All stages collate the same micro-batches, so only the hidden tensor travels."""

    def __init__(self, root: Root, engine: Engine, mesh: Mesh, pipeline: Pipeline) -> None:
        self._root = root
        self._engine = engine
        self._pipeline = pipeline
        self._index, self._stages = mesh.group("pipeline").rank, mesh.group("pipeline").size
        self._first, self._last = self._index == 0, self._index == self._stages - 1
        self._links = Links(mesh.world, mesh.group("pipeline"))

    def train(
        self, micro_batches: Sequence[MicroBatch], weight: Callable[[], Tensor], forward: Forward | None = None
    ) -> dict[int, Tensor]:
        full = [index for index, each in enumerate(micro_batches) if each.batch is not None]
        fillers = {index for index, each in enumerate(micro_batches) if each.filler}
        live: dict[int, tuple[Tensor | None, Tensor]] = {}
        losses = {}
        for kind, turn in self._pipeline.order(self._index, self._stages, len(full)):
            index = full[turn]
            if kind == "forward":
                live[turn] = self._forward(micro_batches[index], forward)
                if self._last and index not in fillers:
                    losses[index] = live[turn][1].detach()
            else:
                factor = (lambda: torch.zeros_like(weight())) if index in fillers else weight
                self._root.note_filler(index in fillers)  # For the blocks that run again.
                self._backward(*live.pop(turn), factor, last=turn == len(micro_batches) - 1)
        self._links.finish()
        for turn in range(len(full), len(micro_batches)):
            self._engine.backward(None, None, last=turn == len(micro_batches) - 1)
        return losses

    def evaluate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        if micro_batch.batch is None:
            return {}
        hidden, output = self._forward(micro_batch)
        self._links.finish()
        if not self._last:
            return {}
        more = call_root(self._root, micro_batch, "metrics", hidden) if has_method(self._root.stage, "metrics") else {}
        return {} if micro_batch.filler else {"eval_loss": output, **as_metrics(more)}

    def metrics(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """The last stage's metrics with no loss, for a task that has metrics."""
        if not has_method(self._root.task, "metrics"):
            return {}
        found = self.call(micro_batch, "metrics" if has_method(self._root.stage, "metrics") else "loss")
        return as_metrics(found) if self._last and has_method(self._root.stage, "metrics") else {}

    def evaluate_together(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        return {}

    def call(self, micro_batch: MicroBatch, method: str) -> Any:
        if self._last:
            return call_root(self._root, micro_batch, method, self._links.receive_forward())
        self._forward(micro_batch)
        self._links.finish()
        return None

    def _forward(self, micro_batch: MicroBatch, forward: Forward | None = None) -> tuple[Tensor | None, Tensor]:
        hidden = None if self._first else self._links.receive_forward().requires_grad_()
        self._links.flush()
        with phase("forward"):
            # A copy, which the stage may change in place as it could the output of any layer.
            output = (forward or loss_of(self._root))(micro_batch, None if hidden is None else hidden.clone())
        if self._last:
            return hidden, as_loss(output)
        self._links.send_forward(output)
        return hidden, output

    def _backward(self, hidden: Tensor | None, output: Tensor, weight: Callable[[], Tensor], last: bool) -> None:
        gradient = weight() if self._last else self._links.receive_backward(output)
        self._links.flush()
        with phase("backward"):
            self._engine.backward(output, gradient, last)
        if hidden is not None:
            self._links.send_backward(torch.zeros_like(hidden) if hidden.grad is None else hidden.grad)
