"""Replaying a micro-batch's forward and backward as one CUDA graph, which spares the host its thousands of launches.

A graph has fixed addresses, and runs no Python. The weights and the buckets never move at stages 0 and 1, so only the
batch, its seeds and the loss's weight are copied in. No collective is inside: buckets are reduced after backward.
"""

import gc
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.errors import GaccError
from gacc.launcher.io.trace import phase
from gacc.launcher.model.root import Root
from gacc.launcher.strategies.runner import Forward, Sequential
from gacc.ops import torch_private
from gacc.ops.shard import upload

MOST_GRAPHS = 16

Replay = Callable[[], object]
Record = Callable[[Callable[[], Tensor]], tuple[Replay, Tensor]]
"""Records a function's work without doing it. Returns what does it, and the tensor that then holds the result."""


class _Recorder:
    """Records one run's graphs. They share their memory, since each one's result is read before the next runs.

    A later run needs another pool: torch refuses one whose graphs are all gone.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        gc.collect()  # An earlier forward's autograd nodes would tie this one to their stream.
        graph = torch.cuda.CUDAGraph()
        # The loader's, the saver's and NCCL's threads go on with their own CUDA calls meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result


RECORDERS: dict[str, Callable[[], Record]] = {"cuda": _Recorder}
"""By device type."""


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    """The batch's tensors, the seeds and the loss's weight."""
    replay: Replay
    loss: Tensor
    written: frozenset[str]


class Graphed(Sequential):
    """Runs a kind of micro-batch in the ordinary way once, which compiles its kernels, and from a graph after that."""

    def __init__(self, root: Root, engine: FlatEngine) -> None:
        super().__init__(root, engine)
        self._reducer = engine.reducer
        self._all_modules = list(root.modules())
        self._all_parameters = list(root.parameters())
        self._own_hooks = self._count_hooks()
        self._record = RECORDERS[root.device.type]()
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}

    def _count_hooks(self) -> int:
        """The number of hooks on the model. One that a callback adds would not run in a replay."""
        total = sum(torch_private.count_hooks(module) for module in self._all_modules)
        with torch_private.without_subclass_overrides():
            for parameter in self._all_parameters:
                total += len(torch_private.gradient_hooks(parameter))
                total += len(torch_private.accumulation_hooks(parameter))
        return total

    def _kind(self, micro_batch: MicroBatch) -> Hashable | None:
        """All that decides which kernels a micro-batch launches. None if it must run in the ordinary way."""
        batch: Any = micro_batch.batch
        if not all(type(each) is Tensor for each in batch.values()) or self._count_hooks() != self._own_hooks:
            return None
        shapes = tuple((name, each.shape, each.dtype) for name, each in batch.items())
        modes = tuple(module.training for module in self._all_modules)
        with torch_private.without_subclass_overrides():  # Reading a flag must not wait for a weight to arrive.
            trainable = tuple(parameter.requires_grad for parameter in self._all_parameters)
            frozen = (parameter for parameter in self._all_parameters if not parameter.requires_grad)
            movable = itertools.chain(frozen, self._root.buffers())  # A callback may give these other memory.
            addresses = tuple(tensor.data_ptr() for tensor in movable)
        return shapes, len(micro_batch.seeds), self._reducer.written, modes, trainable, addresses

    def differentiate(
        self, micro_batch: MicroBatch, forward: Forward, weight: Callable[[], Tensor], last: bool
    ) -> Tensor:
        kind = self._kind(micro_batch)
        may_capture = kind in self._seen and len(self._graphs) < MOST_GRAPHS
        if kind in self._graphs or may_capture:
            return self._replay(kind, micro_batch, weight, last)
        if kind is not None:
            self._seen.add(kind)
        return super().differentiate(micro_batch, forward, weight, last)

    def _replay(self, kind: Hashable, micro_batch: MicroBatch, weight: Callable[[], Tensor], last: bool) -> Tensor:
        """Runs a micro-batch from the graph of its kind, which is captured at the first call."""
        batch: Any = micro_batch.batch
        device = self._root.device
        values = [*batch.values(), upload(micro_batch.seeds, torch.int64, device), weight()]
        self._engine.wait()
        if kind not in self._graphs:
            inputs = [each.to(device, copy=True) for each in values]
            self._graphs[kind] = self._capture(list(batch), inputs)
        graph = self._graphs[kind]
        with phase("replay"):
            for graph_input, value in zip(graph.inputs, values, strict=True):
                graph_input.copy_(value, non_blocking=True)
            graph.replay()
        self._reducer.note_written(graph.written)
        self._engine.backward(None, None, last)
        return graph.loss.clone()

    def _capture(self, names: list[str], inputs: list[Tensor]) -> _Graph:
        *tensors, seeds, weight = inputs

        def work() -> Tensor:
            loss: Tensor = self._root(dict(zip(names, tensors, strict=True)), seeds=seeds)
            self._engine.backward(loss, weight, last=False)
            return loss.detach()

        try:
            replay, loss = self._record(work)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise GaccError(f"CUDA could not record this model's work: {error}\nUse cuda_graphs=false.") from error
        return _Graph(inputs, replay, loss, self._reducer.written)
