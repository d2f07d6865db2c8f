"""Sharding stages 0 to 2: weights and gradients in flat buckets that divide equally among the ranks."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from gacc.launcher.engine.buffers import Buffers, Pooled, Resident
from gacc.launcher.engine.gathers import Gathers
from gacc.launcher.engine.gradients import Gradients
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.reduction import Routes, Window
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.model.agreement import copy_from_first
from gacc.launcher.model.parameters import DTYPES
from gacc.ops import direct
from gacc.ops.layout import Bucket, lay_out
from gacc.ops.shard import Piece

log = logging.getLogger(__name__)


def lanes(setup: Setup, key: str, asked: int, own_buckets: int) -> int:
    buckets = max(setup.mesh.world.gather(own_buckets))  # Pipeline stages differ, and all must make the same groups.
    if asked > max(buckets, 1):
        where = " outside the blocks" if setup.config.sharding.stage == 3 else ""
        log.warning("%s=%d is lowered to %d%s, the number of buckets", key, asked, max(buckets, 1), where)
    return max(min(asked, buckets), 1)


def wire_dtype(setup: Setup) -> torch.dtype:
    asked = setup.config.bucket.reduce_dtype
    return DTYPES[setup.config.accumulation.dtype if asked == "auto" else asked]


def plan_buckets(setup: Setup, stage: int) -> list[Bucket]:
    ranks = setup.mesh.group_size if stage or setup.config.groups.hierarchical else 1
    groups = setup.bucketing.group(setup.tensors, DTYPES[setup.config.accumulation.dtype].itemsize)
    try:
        buckets = lay_out(setup.tensors, groups, ranks)
    except ValueError as error:
        raise InputError(f"bucket._target_={setup.config.bucket.target}: {error}.") from None
    if stage:
        return buckets
    # Padded for a hierarchical reduction, but every rank owns the whole.
    return [replace(bucket, shard_numel=bucket.numel, ranks=1) for bucket in buckets]


def plan_reduction(setup: Setup, buckets: Sequence[Bucket], stage: int, overlap: bool) -> tuple[Buffers, Window, bool]:
    """The gradients' memory, the reductions that may be under way, and whether those start during backward."""
    config, mesh = setup.config, setup.mesh
    group = mesh.inside() if stage else mesh.alone()
    pooled = stage == 2 and group.size > 1
    overlap = overlap and config.bucket.overlap and config.clip.after_reduce and not config.groups.compute_stream

    reduce_lanes = lanes(setup, "groups.reduce", config.groups.reduce, len(buckets))
    routes = Routes(mesh, stage, config.groups.hierarchical, reduce_lanes, wire_dtype(setup))
    dtype, device, shared = DTYPES[config.accumulation.dtype], mesh.world.device, mesh.data().size > 1
    buffers: Buffers = (
        Pooled(buckets, routes, dtype, device)
        if pooled
        else Resident(buckets, group, routes if shared else None, dtype, device)
    )
    # Without overlap, stage 2 still reduces each bucket when it is ready, or it could not free it.
    serial = config.groups.compute_stream or (pooled and not overlap)
    return buffers, Window(0 if serial else max(2, reduce_lanes)), pooled or (overlap and shared)


class FlatEngine:
    lockstep = False
    path = 0

    def __init__(self, setup: Setup, stage: int, overlap: bool = True, foreign: Collection[int] = ()) -> None:
        """`foreign` holds the `id` of each parameter that another engine looks after."""
        config, mesh, model = setup.config, setup.mesh, setup.root.model
        self.group = mesh.inside() if stage else mesh.alone()
        self.buckets = plan_buckets(setup, stage)
        named = dict(model.named_parameters())
        self._parameters = {tensor.name: named[tensor.name] for tensor in setup.tensors}
        buffers, window, eager = plan_reduction(setup, self.buckets, stage, overlap)

        self.pieces: list[Piece] = []
        self._weights = [self._adopt(setup, *pair) for pair in zip(self.buckets, buffers.owned, strict=True)]
        self._place_the_rest(setup, foreign)
        self._checked = False

        self._gradients = Gradients(self.buckets, self._parameters, buffers, window, eager)
        if config.bucket.direct:
            compiled = {module for block in setup.compiled for module in block.modules()}
            for module in model.modules():
                plain = isinstance(module, nn.Linear | nn.Embedding) and module not in compiled
                if plain and id(module._parameters.get("weight")) in self._gradients.sinks:
                    direct.install(module, self._gradients.sinks)
        self._gathers = self._make_gathers(setup) if self.group.size > 1 else None

        itemsize = DTYPES[config.accumulation.dtype].itemsize
        largest = max((bucket.numel for bucket in self.buckets), default=0) * itemsize / 2**20
        self.summary = {
            "buckets": f"{len(self.buckets)}, the largest {largest:.1f} MiB",
            "sharding": f"stage {stage}" + (f", over {self.group.size} ranks" if self.group.size > 1 else ""),
        }

    @torch.no_grad()
    def _adopt(self, setup: Setup, bucket: Bucket, grad: Tensor) -> Tensor:
        """Moves a bucket's parameters into one buffer. The masters are taken before any rounding."""
        exact = torch.zeros(bucket.numel, dtype=torch.float32, device=grad.device)
        for name, view in bucket.views(exact).items():
            view.copy_(self._parameters[name])
        setup.mesh.data().broadcast(exact).wait()
        weights = exact.to(bucket.dtype)
        for name, view in bucket.views(weights).items():
            self._parameters[name].grad = None
            self._parameters[name].data = view
        low = bucket.dtype != torch.float32
        masters = self.group.part(exact).clone() if low else self.group.part(exact)
        for segment in bucket.segments(self.group.rank):
            part = slice(segment.shard_offset, segment.shard_offset + segment.length)
            weight = self.group.part(weights)[part] if low else None
            self.pieces.append(Piece(segment.name, segment.tensor_offset, grad[part], masters[part], weight))
        return weights

    def _place_the_rest(self, setup: Setup, foreign: Collection[int]) -> None:
        """Not `model.to`: on a GPU that would move a recurrent layer's weights out of their bucket."""
        model = setup.root.model
        frozen = [p for p in model.parameters() if not p.requires_grad and id(p) not in foreign]
        rest = [*frozen, *model.buffers()]
        for tensor in rest:
            tensor.data = tensor.data.to(setup.mesh.world.device)
        copy_from_first(setup.mesh.data(), rest)

    def _make_gathers(self, setup: Setup) -> Gathers:
        config, model = setup.config, setup.root.model
        overlap = config.sharding.overlap and not config.groups.compute_stream
        watchable = all(type(p) is nn.Parameter for p in self._parameters.values()) and not any(
            isinstance(module, torch.jit.ScriptModule) for module in model.modules()
        )
        if overlap and not watchable:
            log.warning("sharding.overlap is off: reads by TorchScript or of Parameter subclasses cannot be watched")
        count = lanes(setup, "groups.broadcast", config.groups.broadcast, len(self.buckets))
        members = [[self._parameters[tensor.name] for tensor in bucket.tensors] for bucket in self.buckets]
        groups = [setup.mesh.inside(lane) for lane in range(count)]
        gathers = Gathers(setup.mesh.world, groups, self._weights, members, overlap and watchable)
        if overlap and watchable:
            for module in model.modules():
                if module in setup.compiled or _is_compiled(module):
                    gathers.wait_before(module, module.parameters())
                elif not type(module).__module__.startswith("torch.nn."):
                    gathers.wait_before(module, module.parameters(recurse=False))
        return gathers

    def _check_weights_stayed(self, buckets: Sequence[Bucket]) -> None:
        for bucket, flat in zip(buckets, self._weights, strict=True):
            for tensor in bucket.tensors:
                if self._parameters[tensor.name].untyped_storage()._cdata != flat.untyped_storage()._cdata:
                    raise GaccError(
                        f"The model moved {tensor.name} to other memory during forward, so updates would not reach "
                        "it. Change weights in place, and do not call `.to()` or `flatten_parameters()` there."
                    )

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        self.wait()
        self._gradients.backward(output, gradient, last)

    def local_gradients(self) -> dict[str, Tensor]:
        return self._gradients.local()

    def finish(self) -> set[str]:
        if not self._checked:
            self._check_weights_stayed(self.buckets)
            self._checked = True
        return self._gradients.finish()

    def publish(self) -> None:
        if self._gathers is not None:
            self._gathers.start()

    def wait(self) -> None:
        if self._gathers is not None:
            self._gathers.wait()


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
