"""Sharding stages 0 to 2: weights and gradients in flat buckets that divide equally among the ranks."""

import logging
from collections.abc import Collection

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.agreement import broadcast_tensors
from gacc.launcher.distributed.mesh import DATA, Mesh
from gacc.launcher.engine.all_gather import AllGathers
from gacc.launcher.engine.backward import Backward, install_direct_writes
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout, lay_out_buckets
from gacc.launcher.engine.storage import BucketStorage, communicator_count, prefetches
from gacc.launcher.engine.watch import WeightWatch
from gacc.launcher.model.meta import replace_data
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.model.weights import ModelWeights, fill

log = logging.getLogger(__name__)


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

        `foreign` holds the `id` of each parameter that another engine looks after.
        """
        config, model = setup.config, setup.root.model
        source = None
        if layout is None:
            layout = EngineLayout(lay_out_buckets(setup, stage), stage, overlap)
            source = ModelWeights(model, layout.buckets, setup.mesh)
        storage = BucketStorage(setup, layout)
        self.buckets, self.group, self.pieces = layout.buckets, storage.group, storage.pieces
        self._weights, self.reducer = storage.weights, storage.reducer

        named = dict(model.named_parameters())
        self._parameters = {name: named[name] for name in self.reducer.bucket_of}
        self.watch = WeightWatch()
        for bucket, flat in zip(self.buckets, self._weights, strict=True):
            for name, view in bucket.views(flat).items():
                named[name].grad = None
                replace_data(named[name], view)
                self.watch.add(name, named[name], view)
        self._move_untrained(model, setup.mesh, foreign)
        for name, parameter in named.items():
            if not parameter.requires_grad and id(parameter) not in foreign:
                self.watch.add(name, parameter, None)

        self._backward = Backward(self._parameters, self.reducer)
        self.strangers = self._backward.strangers
        if config.bucket.direct:
            install_direct_writes(setup, self._backward.sinks)
        self._gathers = self._make_gathers(setup) if self.group.size > 1 else None

        itemsize = DTYPES[config.accumulation.dtype].itemsize
        largest = max((bucket.numel for bucket in self.buckets), default=0) * itemsize / 2**20
        self.summary = {
            "buckets": f"{len(self.buckets)}, the largest {largest:.1f} MiB",
            "sharding": f"stage {stage}" + (f", over {self.group.size} ranks" if self.group.size > 1 else ""),
        }
        if source is not None:
            fill(self.pieces, source)
            FlatEngine.publish(self)  # A subclass's own may need what its constructor has yet to set.

    def _move_untrained(self, model: nn.Module, mesh: Mesh, foreign: Collection[int]) -> None:
        """Moves frozen parameters and buffers to the device. `model.to` would pull an RNN's weights from its bucket."""
        frozen = [p for p in model.parameters() if not p.requires_grad and id(p) not in foreign]
        built = [tensor for tensor in (*frozen, *model.buffers()) if not tensor.is_meta]
        for tensor in built:
            tensor.data = tensor.data.to(mesh.world.device)
        broadcast_tensors(mesh.group(*DATA), built)
        for tensor in frozen:
            if tensor.is_meta:
                replace_data(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=mesh.world.device))

    def _make_gathers(self, setup: Setup) -> AllGathers:
        config, model = setup.config, setup.root.model
        overlap = prefetches(config)
        watchable = all(type(p) is nn.Parameter for p in self._parameters.values()) and not any(
            isinstance(module, torch.jit.ScriptModule) for module in model.modules()
        )
        if overlap and not watchable:
            log.warning("sharding.overlap is off: reads by TorchScript or of Parameter subclasses cannot be watched")
        count = communicator_count(setup, "groups.broadcast", config.groups.broadcast, len(self.buckets))
        members = [[self._parameters[tensor.name] for tensor in bucket.tensors] for bucket in self.buckets]
        groups = [setup.mesh.group("shard", communicator=index) for index in range(count)]
        gathers = AllGathers(setup.mesh.world, groups, self._weights, members, overlap and watchable)
        if overlap and watchable:
            for module in model.modules():
                if module in setup.compiled or _is_compiled(module):
                    gathers.wait_before(module, module.parameters())
                elif not type(module).__module__.startswith("torch.nn."):
                    gathers.wait_before(module, module.parameters(recurse=False))
        return gathers

    def begin_update(self, loss_scale: float) -> None:
        self._backward.begin_update(loss_scale)

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        self.wait()
        self._backward.run(output, gradient, last)
        self.reducer.end_backward()

    def local_gradients(self) -> dict[str, Tensor]:
        return self.reducer.local()

    def finish(self) -> set[str]:
        return self.reducer.finish()

    def publish(self) -> None:
        if self._gathers is not None:
            self._gathers.start()
            if self.watch.aliases.any_held():  # A read through one would not wait for its weight.
                self._gathers.wait()

    def wait(self) -> None:
        if self._gathers is not None:
            self._gathers.wait()


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
