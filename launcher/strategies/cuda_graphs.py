"""Replaying a micro-batch's forward and backward as one CUDA graph, which spares the host its thousands of launches.

A graph has fixed addresses, and runs no Python. The weights and the buckets never move at stages 0 and 1, so only the
batch, its seeds and the loss's weight are copied in. No collective is inside: buckets are reduced after backward.
"""

import functools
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
from gacc.ops.shard import upload

MOST_GRAPHS = 16

Replay = Callable[[], object]
Record = Callable[[Callable[[], Tensor]], tuple[Replay, Tensor]]
"""Records a function's work without doing it. Returns what does it, and the tensor that then holds the result."""


@functools.cache
def _pool() -> Any:
    """The memory of all the graphs. They may share it, since each one's result is read before the next runs."""
    return torch.cuda.graph_pool_handle()


def _record(work: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
    gc.collect()  # An earlier forward's autograd nodes would tie this one to their stream.
    graph = torch.cuda.CUDAGraph()
    # The loader's, the saver's and NCCL's threads go on with their own CUDA calls meanwhile.
    with torch.cuda.graph(graph, _pool(), capture_error_mode="thread_local"):
        result = work()
    return graph.replay, result


RECORDERS: dict[str, Record] = {"cuda": _record}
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
        self._modules, self._parameters = list(root.modules()), list(root.parameters())
        self._own_hooks = self._hooks()
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}

    def _hooks(self) -> int:
        """The number of hooks on the model. One that a callback adds would not run in a replay."""
        kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
        on_modules = sum(len(vars(module)[kind]) for module, kind in itertools.product(self._modules, kinds))
        with torch._C.DisableTorchFunctionSubclass():
            tables = (table for p in self._parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks))
            return on_modules + sum(len(table) for table in tables if table)

    def _kind(self, micro_batch: MicroBatch) -> Hashable | None:
        """All that decides which kernels a micro-batch launches. None if it must run in the ordinary way."""
        batch: Any = micro_batch.batch
        if not all(type(each) is Tensor for each in batch.values()) or self._hooks() != self._own_hooks:
            return None
        shapes = tuple((name, each.shape, each.dtype) for name, each in batch.items())
        with torch._C.DisableTorchFunctionSubclass():  # Reading a flag must not wait for a weight to arrive.
            modes = *(module.training for module in self._modules), *(p.requires_grad for p in self._parameters)
            frozen = (p for p in self._parameters if not p.requires_grad)
            movable = itertools.chain(frozen, self._root.buffers())  # A callback may give these other memory.
            places = tuple(tensor.data_ptr() for tensor in movable)
        return shapes, len(micro_batch.seeds), self._reducer.written, modes, places

    def differentiate(
        self, micro_batch: MicroBatch, forward: Forward, weight: Callable[[], Tensor], last: bool
    ) -> Tensor:
        kind = self._kind(micro_batch)
        if kind not in self._graphs and (kind not in self._seen or len(self._graphs) == MOST_GRAPHS):
            self._seen |= {kind} - {None}
            return super().differentiate(micro_batch, forward, weight, last)
        batch: Any = micro_batch.batch
        device = self._root.device
        values = [*batch.values(), upload(micro_batch.seeds, torch.int64, device), weight()]
        self._engine.wait()
        if kind not in self._graphs:
            self._graphs[kind] = self._capture(list(batch), [each.to(device, copy=True) for each in values])
        graph = self._graphs[kind]
        with phase("replay"):
            for place, value in zip(graph.inputs, values, strict=True):
                place.copy_(value, non_blocking=True)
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
            replay, loss = RECORDERS[self._root.device.type](work)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise GaccError(f"CUDA could not record this model's work: {error}\nUse cuda_graphs=false.") from error
        return _Graph(inputs, replay, loss, self._reducer.written)
