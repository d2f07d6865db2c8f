"""One micro-batch's forward and backward on fake tensors: how much is live, and when gradients appear."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from gacc.launcher.assembly import activations, fakes
from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.engine.backward import Backward, install_direct_writes
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.markers import Markers
from gacc.launcher.engine.observing import Observing
from gacc.launcher.engine.reduction import Reducer
from gacc.launcher.errors import GaccError
from gacc.launcher.model import host_pages, rows
from gacc.launcher.model.dropout import keyed
from gacc.launcher.model.metadata import reads_values
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.model.root import as_loss
from gacc.launcher.plan.events import Event, Kind, Trace
from gacc.launcher.plan.memory_tracker import MemoryTracker
from gacc.launcher.plan.outline import brief, fused_layers
from gacc.launcher.plan.repeats import Repeats
from gacc.launcher.plan.traffic import DryMesh
from gacc.launcher.strategies import batch_loss
from gacc.launcher.task import Batch, forward_name, has_batch_loss, packed_lengths, takes
from gacc.ops import stand_ins


class _Hidden(NamedTuple):
    """What one pipeline stage hands to the next."""

    shape: torch.Size
    dtype: torch.dtype


def _embeddings_outside_blocks(setup: Setup) -> list[nn.Module]:
    inside = {module for block in setup.blocks for module in block.modules()}
    embeddings = [module for module in setup.root.model.modules() if isinstance(module, nn.Embedding)]
    return [module for module in embeddings if module not in inside]


def guess(setup: Setup) -> Trace:
    """The trace of a model with no batch to run: embeddings, blocks and then the rest, with no activations."""
    names = {parameter: name for name, parameter in setup.root.model.named_parameters()}
    trained = {tensor.name for tensor in setup.tensors}
    events: list[Event] = []
    written: dict[int, list[str]] = {}  # By the index of an event, the gradients that follow backward's return to it.
    for module in (*_embeddings_outside_blocks(setup), *setup.blocks):
        own = [names[parameter] for parameter in module.parameters()]
        if own and own[0] not in setup.elsewhere:
            events += [Event("enter", module), Event("leave", module)]
            written[len(events) - 1] = [name for name in reversed(own) if name in trained]
    called = {name for each in written.values() for name in each}
    rest = [tensor.name for tensor in setup.tensors if tensor.tied or tensor.name not in called]
    events += [Event("read", name) for name in rest]
    written[len(events)] = rest
    events += [Event("forward_end"), Event("backward_start")]

    last_write = {name: index for index in reversed(written) for name in written[index]}
    for index in reversed(written):
        events.append(Event("rewind", index))
        for name in written[index]:
            events.append(Event("write", name))
            if last_write[name] == index:
                events.append(Event("done", name))
    return Trace([*events, Event("backward_end")], trained)


class Tracer:
    """Takes the reducer's place under the engine's own `Backward`, and notes its calls and the bytes that are live.

    Use it under the fake-tensor mode of `setup`'s model, which it changes as an engine would.
    """

    def __init__(self, setup: Setup, mesh: DryMesh, batching: Batching) -> None:
        """`mesh` is the one that the model was split on."""
        device = mesh.device
        config = setup.config
        model = setup.root.model
        self._setup = setup
        self._mesh = mesh
        self._device = device
        self._batching = batching
        self._memory = MemoryTracker()
        self._trace = Trace()
        self._markers: Markers | None = None
        """None outside a forward."""

        watch = contextlib.nullcontext if setup.root.sites is None else setup.root.sites.watch
        self._on_device = functools.partial(stand_ins.on_device, device, first=watch)
        for block in setup.blocks:
            block.forward = self._on_device(block.forward)  # Each block too, since backward may run it again.
        for module in (*_embeddings_outside_blocks(setup), *setup.blocks):
            module.register_forward_pre_hook(lambda module, _: self._boundary("enter", module))
            module.register_forward_hook(lambda module, *_: self._boundary("leave", module))
        inside = {parameter for block in setup.blocks for parameter in block.parameters()}
        self._outside_blocks = {id(p): name for name, p in model.named_parameters() if p not in inside}
        self._host = host_pages.Counter()
        tiled = activations.wrap(setup, self._host, compiled=False).tiled
        for layer in nn.ModuleList(tiled).modules():
            if isinstance(layer, nn.Dropout):  # A tile's second run is outside its block's.
                layer.forward = self._on_device(layer.forward)  # type: ignore[method-assign]
        self._repeats = Repeats(model, setup.blocks)

        self._gradients = {}
        for tensor in setup.tensors:
            # A CPU widens the factors of an fp32 sum first. A GPU makes no such copies.
            dtype = DTYPES[config.accumulation.dtype] if device == "cpu" else tensor.dtype
            self._gradients[tensor.name] = torch.empty(tensor.local_shape, dtype=dtype)
        named = dict(model.named_parameters())
        self._backward = Backward({name: named[name] for name in self._gradients}, cast(Reducer, self))
        if config.bucket.direct:
            install_direct_writes(setup, self._backward.sinks)

    def run(self, batch: Batch, stage_modules: Sequence[nn.Module]) -> list[Trace]:
        """A trace for each pipeline stage, or with no stages one for the whole model."""
        forwards = self._forwards(stage_modules)
        traces = []
        hidden = None
        with fused_layers(self._setup.config.ops, self._device):
            for pipeline_rank, forward in enumerate(forwards):
                part = stage_modules[pipeline_rank] if stage_modules else self._setup.root.model
                run = functools.partial(self._record, forward, hidden, batch, pipeline_rank == len(forwards) - 1)
                trace, hidden = self._repeats.trace(run, part)
                traces.append(trace)
        return traces

    def _record(
        self, forward: Callable[..., Tensor], received: _Hidden | None, batch: Batch, is_last: bool
    ) -> tuple[Trace, _Hidden]:
        self._memory = MemoryTracker()
        self._trace = Trace()
        self._host.taken = 0
        self._mesh.take_sent()
        with self._memory:
            return self._trace, self._pass(forward, received, batch, is_last)

    def _forwards(self, stage_modules: Sequence[Any]) -> list[Callable[..., Any]]:
        """For each pipeline stage, a function of the hidden states and the batch."""
        task = self._setup.root.task
        if not stage_modules:
            forward = getattr(task, forward_name(task))
            return [lambda hidden, batch: forward(self._setup.root.model, batch)]
        *forwards, last = stage_modules
        if has_batch_loss(task) and takes(last, "encode", 2):
            last = last.encode
        return [*forwards, last]

    def _pass(self, forward: Callable[..., Tensor], received: _Hidden | None, batch: Batch, is_last: bool) -> _Hidden:
        """One pipeline stage's forward and backward."""
        root = self._setup.root
        hidden = None if received is None else torch.empty(received.shape, dtype=received.dtype, requires_grad=True)
        markers = Markers(torch.device("cpu"))
        self._markers = markers
        lengths = packed_lengths(root.task, batch)
        samples = len(lengths) if lengths else self._batching.largest_micro_batch
        keys = keyed(root.sites, root.task, batch, range(samples))
        reads = Observing(self._note_reads)
        with root.autocast(), reads, keys:
            output = self._on_device(forward)(None if hidden is None else hidden.clone(), fakes.fake_batch(batch))
        if is_last and has_batch_loss(root.task):
            output = self._through_batch_loss(output)
        self._boundary("forward_end")
        self._markers = None
        output = markers.join(as_loss(output) if is_last else output)

        self._note("backward_start")
        self._trace.kept = self._memory.live
        self._trace.parked = self._host.taken
        self._trace.output = 0 if is_last else output.nbytes
        self._backward.run(output, torch.empty_like(output), last=True)
        self._note("backward_end")
        return _Hidden(output.shape, output.dtype)

    def _through_batch_loss(self, outputs: object) -> Tensor:
        """Takes `batch_loss` on as many rows as an update has, and gives the micro-batch's own their gradients."""
        samples = self._batching.largest_micro_batch
        own = rows.as_columns(outputs, samples, "encode")
        whole = {name: rows.widened(x.detach()).new_empty(self._batching.size, *x.shape[1:]) for name, x in own.items()}
        self._trace.rows = sum(column.nbytes for column in whole.values())
        _, gradients = batch_loss.differentiate(self._setup.root, whole, batch_loss.trained(own))
        own_gradients = {name: gradient[:samples] for name, gradient in gradients.items()}
        return batch_loss.surrogate(own, own_gradients, torch.device("cpu"))

    # The calls that `Backward` makes on a reducer.

    def begin_backward(self, last: bool) -> bool:
        return True

    def expect(self, reached: Collection[str]) -> None:
        self._trace.reached = reached

    def destination(self, name: str) -> tuple[Tensor, bool]:
        self._note("write", name)
        return self._gradients[name], True

    def complete(self, name: str) -> None:
        self._note("done", name)

    # Noting events.

    def _note_reads(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Notes each read of a parameter outside the blocks, which is when stage 3 would gather it."""
        if reads_values(func):
            for argument in (*args, *kwargs.values()):
                if id(argument) in self._outside_blocks:
                    self._note("read", self._outside_blocks[id(argument)])

    def _note(self, kind: Kind, subject: nn.Module | str | int | None = None) -> None:
        peak = self._memory.take_peak()
        self._trace.events.append(
            Event(kind, subject, peak, self._memory.live, self._host.taken, round(self._mesh.sent))
        )

    def _boundary(self, kind: Kind, module: nn.Module | None = None) -> None:
        """Notes a point of forward at which stage 3 may end a span, and has backward note when it comes back there."""
        if self._markers is not None:
            self._markers.add(functools.partial(self._note, "rewind", len(self._trace.events)))
            self._note(kind, module)


def record(
    setup: Setup, mesh: DryMesh, batching: Batching, batch: Batch | None, stage_modules: Sequence[nn.Module]
) -> list[Trace] | str:
    """A trace for each pipeline stage, or the reason why there is none."""
    if batch is None:
        return "the task has no batch to show. Give it an `outline(samples)` (docs/plan.md), or add --read-data"
    try:
        with fakes.without_error_logs():
            return Tracer(setup, mesh, batching).run(batch, stage_modules)
    except GaccError:
        raise
    except Exception as error:
        return f"the loss does not run on tensors that have no values ({brief(error)})"
