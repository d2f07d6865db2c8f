"""Sharding stages 0 to 2: weights and gradients in flat buckets that divide equally among the ranks."""

import logging
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, type_before_parametrizations

from gacc.launcher.distributed.agreement import broadcast_tensors
from gacc.launcher.distributed.mesh import HOLDERS, SHARDS, GroupsBySplit, Mesh
from gacc.launcher.engine.all_gather import AllGathers
from gacc.launcher.engine.backward import Backward, install_direct_writes
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout, lay_out_buckets
from gacc.launcher.engine.storage import BucketStorage, communicator_count, prefetches
from gacc.launcher.engine.watch import WeightWatch
from gacc.launcher.model import placements
from gacc.launcher.model.meta import replace_data
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.model.weights import ModelWeights, fill
from gacc.ops.torch_private import is_compiled

log = logging.getLogger(__name__)

_TORCH_LAYERS = {getattr(nn.modules, name) for name in nn.modules.__all__} | {
    nn.modules.linear.NonDynamicallyQuantizableLinear,
    ParametrizationList,
}
"""These read their weights only through torch's functions, which a guard intercepts. A subclass may do otherwise."""


class FlatEngine:
    lockstep = False
    path = 0

    def __init__(
        self,
        setup: Setup,
        stage: int,
        overlap: bool = True,
        foreign: Collection[int] = (),
        *,
        layout: EngineLayout | None = None,
    ) -> None:
        """Lays the buckets out, allocates them and fills them from the model. Given a `layout`, it only allocates.

        `stage` is the ZeRO stage. `foreign` holds the `id` of each parameter that another engine looks after.
        """
        model = setup.root.model
        first_weights = None
        if layout is None:
            layout = EngineLayout(lay_out_buckets(setup, stage), stage, overlap)
            first_weights = ModelWeights(model, layout.buckets, setup.mesh, setup.config.offload.optimizer)
        storage = BucketStorage(setup, layout)
        self.buckets = layout.buckets
        self.group = storage.group
        self.pieces = storage.pieces
        self.reducer = storage.reducer
        self._weights = storage.weights

        named = dict(model.named_parameters())
        self.watch = WeightWatch()
        for bucket, flat in zip(self.buckets, self._weights, strict=True):
            for name, view in bucket.views(flat).items():
                self._take_over(name, named[name], view)
        frozen = {name: p for name, p in named.items() if not p.requires_grad and id(p) not in foreign}
        _move_untrained(frozen, model, setup.mesh)
        for name, parameter in frozen.items():
            self.watch.add(name, parameter, None)

        self._trained = {name: named[name] for name in self.reducer.bucket_of}
        self._backward = Backward(self._trained, self.reducer)
        self.strangers = self._backward.strangers
        if setup.config.bucket.direct:
            install_direct_writes(setup, self._backward.sinks)
        self._gathers = self._make_gathers(setup) if self.group.size > 1 else None
        self.summary = self._make_summary(setup, stage)

        if first_weights is not None:
            fill(self.pieces, first_weights)
            FlatEngine.publish(self)  # A subclass's `publish` may need what its constructor has yet to set.

    def _take_over(self, name: str, parameter: nn.Parameter, place: Tensor) -> None:
        """Makes a parameter's data its place in a bucket."""
        parameter.grad = None
        replace_data(parameter, place)
        self.watch.add(name, parameter, place)

    def _make_gathers(self, setup: Setup) -> AllGathers:
        overlap = prefetches(setup.config)
        if overlap and not self._can_intercept_reads(setup.root.model):
            log.warning("sharding.overlap is off: reads by TorchScript or of Parameter subclasses cannot be watched")
            overlap = False
        count = communicator_count(setup, "groups.broadcast", setup.config.groups.broadcast, len(self.buckets))
        groups = GroupsBySplit(setup.mesh, SHARDS, count)
        members = [[self._trained[tensor.name] for tensor in bucket.tensors] for bucket in self.buckets]
        gathers = AllGathers(setup.mesh.world, groups, self.buckets, self._weights, members, overlap)
        if not overlap:
            return gathers
        for module in setup.root.model.modules():
            if module in setup.compiled or is_compiled(module):
                gathers.wait_before(module, module.parameters())
            elif type_before_parametrizations(module) not in _TORCH_LAYERS:
                gathers.wait_before(module, module.parameters(recurse=False))
        return gathers

    def _can_intercept_reads(self, model: nn.Module) -> bool:
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            return False
        return all(type(parameter) is nn.Parameter for parameter in self._trained.values())

    def _make_summary(self, setup: Setup, zero_stage: int) -> dict[str, str]:
        itemsize = DTYPES[setup.config.accumulation.dtype].itemsize
        largest_mib = max((bucket.numel for bucket in self.buckets), default=0) * itemsize / 2**20
        sharding = f"stage {zero_stage}"
        if self.group.size > 1:
            sharding += f", over {self.group.size} ranks"
        return {"buckets": f"{len(self.buckets)}, the largest {largest_mib:.1f} MiB", "sharding": sharding}

    def begin_update(self, loss_scale: float) -> None:
        self._backward.begin_update(loss_scale)

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        self.wait()
        self._backward.run(output, gradient, last)
        self.reducer.end_backward()

    def local_gradients(self) -> dict[str, Tensor]:
        return self.reducer.local_gradients()

    def finish(self) -> set[str]:
        return self.reducer.finish()

    def publish(self) -> None:
        if self._gathers is None:
            return
        self._gathers.start()
        if self.watch.aliases.any_held():  # A read through an alias, such as `.data`, would not wait for its weight.
            self._gathers.wait()

    def wait(self) -> None:
        if self._gathers is not None:
            self._gathers.wait()


def _move_untrained(frozen: Mapping[str, nn.Parameter], model: nn.Module, mesh: Mesh) -> None:
    """Moves frozen parameters and buffers to the device. `model.to` would pull an RNN's weights from its bucket."""
    device = mesh.world.device
    holders = GroupsBySplit(mesh, HOLDERS)
    splits = {name: placement.axis for name, placement in placements.of(model).items()}
    for name, tensor in (*frozen.items(), *model.named_buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)
            broadcast_tensors(holders.of(splits.get(name)), [tensor])
    for parameter in frozen.values():
        if parameter.is_meta:
            replace_data(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device=device))
