"""One stage's part in an update. The accumulation steps are the micro-batches that fill the pipeline."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.mesh import Mesh
from gacc.launcher.engine.interface import Engine
from gacc.launcher.io.trace import phase
from gacc.launcher.model.root import Root, as_loss, as_metrics
from gacc.launcher.model.stage_abilities import gives_metrics
from gacc.launcher.pipeline.links import Links
from gacc.launcher.strategies.pipeline import Pipeline
from gacc.launcher.strategies.runner import Forward, call_root, loss_of
from gacc.launcher.task.abilities import HasMetrics, supports


class _Pass(NamedTuple):
    """One micro-batch's forward through this stage."""

    hidden: Tensor | None
    """What the stage before sent. None on the first stage."""
    output: Tensor


class Pipelined:
    """The runner of one stage. All stages collate the same micro-batches, so only the hidden tensor travels."""

    def __init__(self, root: Root, engine: Engine, mesh: Mesh, pipeline: Pipeline) -> None:
        self._root = root
        self._engine = engine
        self._pipeline = pipeline
        pipe = mesh.group("pipeline")
        self._pipeline_rank = pipe.rank
        self._stages = pipe.size
        self._is_first = pipe.rank == 0
        self._is_last = pipe.rank == pipe.size - 1
        self._links = Links(mesh.world, pipe)

    def train(
        self,
        micro_batches: Sequence[MicroBatch],
        weight: Callable[[], Tensor],
        forward: Forward | None = None,
        after_first_forward: Callable[[], None] | None = None,
    ) -> dict[int, Tensor]:
        def no_weight() -> Tensor:
            return torch.zeros_like(weight())

        # The micro-batches that have samples take the first turns, and the empty ones the rest.
        non_empty = [index for index, each in enumerate(micro_batches) if each.batch is not None]
        last_turn = len(micro_batches) - 1
        awaiting_backward: dict[int, _Pass] = {}
        losses = {}
        for kind, turn in self._pipeline.order(self._pipeline_rank, self._stages, len(non_empty)):
            index = non_empty[turn]
            micro_batch = micro_batches[index]
            if kind == "forward":
                awaiting_backward[turn] = self._forward(micro_batch, forward)
                if self._is_last and not micro_batch.filler:
                    losses[index] = awaiting_backward[turn].output.detach()
                if turn == 0 and after_first_forward is not None:
                    self._links.flush()
                    after_first_forward()
            else:
                self._root.note_filler(micro_batch.filler)  # For the blocks that run again.
                own_weight = no_weight if micro_batch.filler else weight
                self._backward(awaiting_backward.pop(turn), own_weight, last=turn == last_turn)
        self._links.finish()
        for turn in range(len(non_empty), len(micro_batches)):
            self._engine.backward(None, None, last=turn == last_turn)
        return losses

    def evaluate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        if micro_batch.batch is None:
            return {}
        hidden, loss = self._forward(micro_batch)
        self._links.finish()
        if not self._is_last:
            return {}
        metrics = {}
        if self._gives_metrics():
            metrics = call_root(self._root, micro_batch, "metrics", hidden)
        if micro_batch.filler:
            return {}
        return {"eval_loss": loss, **as_metrics(metrics)}

    def metrics(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """The last stage's metrics with no loss, for a task that has metrics."""
        if not supports(self._root.task, HasMetrics):
            return {}
        if self._gives_metrics():
            return as_metrics(self.call(micro_batch, "metrics"))
        self.call(micro_batch, "loss")  # Only the last stage knows whether it has them, so all the stages run.
        return {}

    def _gives_metrics(self) -> bool:
        return self._is_last and gives_metrics(self._root.stage, self._root.task)

    def evaluate_together(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        return {}

    def call(self, micro_batch: MicroBatch, method: str) -> Any:
        if self._is_last:
            return call_root(self._root, micro_batch, method, self._links.receive_forward())
        self._forward(micro_batch)
        self._links.finish()
        return None

    def _forward(self, micro_batch: MicroBatch, forward: Forward | None = None) -> _Pass:
        if forward is None:
            forward = loss_of(self._root)
        hidden = None if self._is_first else self._links.receive_forward().requires_grad_()
        self._links.flush()
        with phase("forward"):
            # A copy, which the stage may change in place as it could the output of any layer.
            output = forward(micro_batch, None if hidden is None else hidden.clone())
        if self._is_last:
            return _Pass(hidden, as_loss(output))
        self._links.send_forward(output)
        return _Pass(hidden, output)

    def _backward(self, forward_pass: _Pass, weight: Callable[[], Tensor], last: bool) -> None:
        hidden, output = forward_pass
        gradient = weight() if self._is_last else self._links.receive_backward(output)
        self._links.flush()
        with phase("backward"):
            self._engine.backward(output, gradient, last)
        if hidden is not None:
            self._links.send_backward(torch.zeros_like(hidden) if hidden.grad is None else hidden.grad)
