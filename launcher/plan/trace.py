"""One micro-batch's forward and backward on fake tensors: how much is live, and when gradients appear."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.engine.backward import Backward, install_direct_writes
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.markers import Markers
from gacc.launcher.engine.reduction import Reducer
from gacc.launcher.errors import GaccError
from gacc.launcher.model import blocks, rows
from gacc.launcher.model.dropout import keyed
from gacc.launcher.model.metadata import reads_values
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.model.patching import patched
from gacc.launcher.model.root import as_loss
from gacc.launcher.plan.memory_tracker import MemoryTracker
from gacc.launcher.plan.outline import brief, fake_batch, fused_layers
from gacc.launcher.strategies import batch_loss
from gacc.launcher.task import Batch, forward_name, has_batch_loss, packed_lengths, takes
from gacc.ops import stand_ins

Kind = Literal["enter", "leave", "read", "forward_end", "backward_start", "rewind", "write", "done", "backward_end"]
"""A call of a block or an embedding starts or ends; a parameter of no block is read; backward comes back to an earlier
event; a parameter's gradient is written or complete. The others are of the whole pass."""


class Event(NamedTuple):
    kind: Kind
    subject: nn.Module | str | int | None = None
    """A module, a parameter's name, or the index of an event."""
    peak: int = 0
    """The most bytes of activations since the event before."""
    live: int = 0


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    reached: Collection[str] | None = None
    """The parameters that backward reaches, if that is known before it runs."""
    kept: int = 0
    """Bytes that wait for backward."""
    output: int = 0
    """Bytes that go on to the next pipeline stage."""
    rows: int = 0
    """Under `batch_loss`, the bytes of a whole update's rows."""


def _lookups(setup: Setup) -> list[nn.Module]:
    inside = {module for block in setup.blocks for module in block.modules()}
    return [m for m in setup.root.model.modules() if isinstance(m, nn.Embedding) and m not in inside]


def guess(setup: Setup) -> Trace:
    """The trace of a model with no batch to run: embeddings, blocks and then the rest, with no activations."""
    names = {id(p): name for name, p in setup.root.model.named_parameters()}
    trained = {tensor.name for tensor in setup.tensors}
    forward: list[Event] = []
    written: dict[int, list[str]] = {}
    for module in (*_lookups(setup), *setup.blocks):
        if (own := [names[id(p)] for p in module.parameters()]) and own[0] not in setup.elsewhere:
            forward += [Event("enter", module), Event("leave", module)]
            written[len(forward) - 1] = [name for name in reversed(own) if name in trained]
    called = {name for each in written.values() for name in each}
    rest = [tensor.name for tensor in setup.tensors if tensor.tied or tensor.name not in called]
    written[len(forward) + len(rest)] = rest
    events = [*forward, *(Event("read", name) for name in rest), Event("forward_end"), Event("backward_start")]
    last_write = {name: index for index in reversed(written) for name in written[index]}
    for index in reversed(written):
        events.append(Event("rewind", index))
        for name in written[index]:
            events += [Event("write", name), *[Event("done", name)] * (last_write[name] == index)]
    return Trace([*events, Event("backward_end")], trained)


class _Reads(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str], note: Callable[[str], None]) -> None:
        super().__init__()
        self._names, self._note = names, note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()) if reads_values(func) else ():
            if id(argument) in self._names:
                self._note(self._names[id(argument)])
        return func(*args, **(kwargs or {}))


class Tracer:
    """Takes the reducer's place under the engine's own `Backward`, and notes its calls and the bytes that are live.

    Use it under the fake-tensor mode of `setup`'s model, which it changes as an engine would.
    """

    def __init__(self, setup: Setup, device: str, batching: Batching) -> None:
        config, model = setup.config, setup.root.model
        self._setup, self._device, self._batching = setup, device, batching
        watch = contextlib.nullcontext if setup.root.sites is None else setup.root.sites.watch
        self._on_device = functools.partial(stand_ins.on_device, device, first=watch)
        self._memory, self._trace = MemoryTracker(), Trace()
        self._markers: Markers | None = None
        for block in setup.blocks:
            block.forward = self._on_device(block.forward)  # Again here, for recomputing in backward.
        for module in (*_lookups(setup), *setup.blocks):
            module.register_forward_pre_hook(lambda module, _: self._boundary("enter", module))
            module.register_forward_hook(lambda module, *_: self._boundary("leave", module))
        inside = {id(p) for block in setup.blocks for p in block.parameters()}
        self._outside = {id(p): name for name, p in model.named_parameters() if id(p) not in inside}
        blocks.wrap(model, setup.blocks, False, config.activation_checkpointing)
        # A CPU widens the factors of an fp32 sum first. A GPU makes no such copies.
        wide = DTYPES[config.accumulation.dtype] if device == "cpu" else None
        self._gradients = {x.name: torch.empty(x.shape, dtype=wide or x.dtype) for x in setup.tensors}
        self._backward = Backward({name: model.get_parameter(name) for name in self._gradients}, cast(Reducer, self))
        if config.bucket.direct:
            install_direct_writes(setup, self._backward.sinks)

    def run(self, batch: Batch, stages: Sequence[nn.Module]) -> list[Trace]:
        """A trace for each pipeline stage, or with no stages one for the whole model."""
        traces = []
        shape: Any = None
        with fused_layers(self._setup.config.ops, self._device):
            for index in range(len(stages) or 1):
                self._memory, self._trace = MemoryTracker(), Trace()
                with self._memory:
                    last = index >= len(stages) - 1
                    shape = self._pass(self._forward(stages[index] if stages else None, last), shape, batch, last)
                traces.append(self._trace)
        return traces

    def _forward(self, stage: Any, last: bool) -> Callable[..., Any]:
        task, model = self._setup.root.task, self._setup.root.model
        if stage is None:
            return lambda _, batch: getattr(task, forward_name(task))(model, batch)
        forward: Callable[..., Any] = (
            stage.encode if last and has_batch_loss(task) and takes(stage, "encode", 2) else stage
        )
        return forward

    def _through_batch_loss(self, outputs: object) -> Tensor:
        """Takes `batch_loss` on as many rows as an update has, and gives the micro-batch's own their gradients."""
        samples, size = self._batching.largest_micro_batch, self._batching.size
        own = rows.as_columns(outputs, samples, "encode")
        whole = {name: rows.widened(x.detach()).new_empty(size, *x.shape[1:]) for name, x in own.items()}
        self._trace.rows = sum(x.nbytes for x in whole.values())
        _, gradients = batch_loss.differentiate(self._setup.root, whole, batch_loss.trained(own))
        return batch_loss.surrogate(own, {name: x[:samples] for name, x in gradients.items()}, torch.device("cpu"))

    def _pass(self, forward: Callable[..., Tensor], shape: Any, batch: Batch, last: bool) -> Any:
        hidden = None if shape is None else torch.empty(shape[0], dtype=shape[1], requires_grad=True)
        self._markers = marks = Markers(torch.device("cpu"))
        root = self._setup.root
        samples = len(packed_lengths(root.task, batch) or ()) or self._batching.largest_micro_batch
        keys = keyed(root.sites, root.task, batch, range(samples))
        reads = _Reads(self._outside, lambda name: self._note("read", name))
        with root.autocast(), reads, keys:
            output = self._on_device(forward)(None if hidden is None else hidden.clone(), fake_batch(batch))
        if last and has_batch_loss(root.task):
            output = self._through_batch_loss(output)
        self._boundary("forward_end")
        self._markers, output = None, marks.join(as_loss(output) if last else output)
        self._note("backward_start")
        self._trace.kept, self._trace.output = self._memory.live, 0 if last else output.nbytes
        self._backward.run(output, torch.empty_like(output), last=True)
        self._note("backward_end")
        return output.shape, output.dtype

    def begin_backward(self, last: bool) -> bool:
        return True

    def expect(self, reached: Collection[str]) -> None:
        self._trace.reached = reached

    def destination(self, name: str) -> tuple[Tensor, bool]:
        self._note("write", name)
        return self._gradients[name], True

    def complete(self, name: str) -> None:
        self._note("done", name)

    def _note(self, kind: Kind, subject: nn.Module | str | int | None = None) -> None:
        self._trace.events.append(Event(kind, subject, self._memory.take_peak(), self._memory.live))

    def _boundary(self, kind: Kind, module: nn.Module | None = None) -> None:
        """Notes a point of forward at which stage 3 may end a span, and that backward comes back to it."""
        if self._markers is not None:
            self._markers.add(functools.partial(self._note, "rewind", len(self._trace.events)))
            self._note(kind, module)


def record(
    setup: Setup, device: str, batching: Batching, batch: Batch | None, stages: Sequence[nn.Module]
) -> list[Trace] | str:
    """A trace for each pipeline stage, or the reason why there is none."""
    if batch is None:
        return "the task has no batch to show. Give it an `outline(samples)` (docs/plan.md), or add --read-data"
    try:
        with patched(logging.getLogger(FakeTensorMode.__module__), "disabled", True):  # It logs each op that fails.
            return Tracer(setup, device, batching).run(batch, stages)
    except GaccError:
        raise
    except Exception as error:
        return f"the loss does not run on tensors that have no values ({brief(error)})"
