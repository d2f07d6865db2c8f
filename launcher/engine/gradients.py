"""Following backward: where each gradient is written, and when a bucket is ready to be reduced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gacc.launcher.engine.buffers import Buffers
from gacc.launcher.engine.graph import leaves
from gacc.launcher.engine.reduction import Window
from gacc.launcher.errors import GaccError
from gacc.ops import direct
from gacc.ops.layout import Bucket


@dataclass(eq=False)
class _Slot:
    """One parameter's place in the buckets: a `direct.Sink`."""

    owner: "Gradients"
    name: str
    bucket: int
    parameter: Tensor

    def is_open(self) -> bool:
        return self.owner.in_own_backward()

    def destination(self) -> tuple[Tensor, bool]:
        return self.owner.destination(self)

    def on_accumulated(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            direct.write(self, parameter.grad)
            parameter.grad = None
        self.owner.complete(self)


class Gradients:
    """Buckets are never cleared: a tensor's first write overwrites, and those not written are zeroed.

    With `eager`, a bucket is reduced as soon as it and all those before it are complete. Otherwise that
    waits for the end of backward, or for `finish` where buckets gather all the micro-batches.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        parameters: Mapping[str, nn.Parameter],
        buffers: Buffers,
        window: Window,
        eager: bool,
    ) -> None:
        self._buffers = buffers
        self._window = window
        self._eager = eager
        self._slots = [
            [_Slot(self, tensor.name, index, parameters[tensor.name]) for tensor in bucket.tensors]
            for index, bucket in enumerate(buckets)
        ]
        self.sinks = {id(slot.parameter): slot for slots in self._slots for slot in slots}
        for slot in self.sinks.values():
            slot.parameter.register_post_accumulate_grad_hook(slot.on_accumulated)
        self._task: int | None = None
        self._awaited: list[set[_Slot]] | None = None
        self._written: set[_Slot] = set()
        self._used: set[str] = set()
        self._reduced = 0
        self._first, self._last = True, False

    def in_own_backward(self) -> bool:
        return self._task == torch._C._current_graph_task_id()

    def destination(self, slot: _Slot) -> tuple[Tensor, bool]:
        if slot.bucket < self._reduced:
            raise GaccError(
                f"{slot.name} got a gradient after its bucket had been reduced: a backward pass runs inside "
                "another. Use non-reentrant checkpointing, or bucket.overlap=false with sharding.stage=1."
            )
        fresh = slot not in self._written
        self._written.add(slot)
        self._used.add(slot.name)
        return self._buffers.view(slot.bucket, slot.name), fresh

    def complete(self, slot: _Slot) -> None:
        if self._awaited is not None and self.in_own_backward():
            self._awaited[slot.bucket].discard(slot)
            self._reduce_ready()

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        self._window.drain()
        self._last = last
        reduces = last or not self._buffers.accumulates
        if output is not None and output.requires_grad:
            if reduces and self._eager:
                reached, hidden = leaves(output)
                if not hidden:
                    self._awaited = [{s for s in slots if id(s.parameter) in reached} for slots in self._slots]
            handle = output.register_hook(self._note_task)
            try:
                output.backward(gradient)
            finally:
                handle.remove()
                self._task = self._awaited = None
        if not self._buffers.accumulates:
            self._flush()

    def local(self) -> dict[str, Tensor]:
        return {name: view for index in range(len(self._slots)) for name, view in self._fill(index).items()}

    def finish(self) -> set[str]:
        if self._buffers.accumulates:
            self._flush()
        self._window.drain()
        used, self._used, self._first = self._used, set(), True
        return used

    def _note_task(self, _: Tensor) -> None:
        self._task = torch._C._current_graph_task_id()

    def _fill(self, index: int) -> dict[str, Tensor]:
        views = {}
        for slot in self._slots[index]:
            views[slot.name] = self._buffers.view(index, slot.name)
            if slot not in self._written:
                views[slot.name].zero_()
        return views

    def _reduce_next(self) -> None:
        self._fill(self._reduced)
        self._window.add(self._buffers.reduce(self._reduced, self._first, self._last))
        self._reduced += 1

    def _reduce_ready(self) -> None:
        while self._awaited is not None and self._reduced < len(self._slots) and not self._awaited[self._reduced]:
            self._reduce_next()

    def _flush(self) -> None:
        while self._reduced < len(self._slots):
            self._reduce_next()
        self._reduced, self._first = 0, False
        self._written.clear()
