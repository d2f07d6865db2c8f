"""Sharding stage 3: FSDP2 gathers each block while it is in use.

FSDP2 would keep whatever lies outside the blocks gathered all through a micro-batch anyway, so those
parameters go to the flat engine at stage 1: no copies, and one reduction for each update. So do those
that FSDP2 refuses: 0-dimensional ones, tied ones, and those of another dtype than their block.
"""

import binascii
import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_any, tree_map_only

from gacc.launcher.cluster.collectives import Group
from gacc.launcher.engine import probe
from gacc.launcher.engine.flat import FlatEngine, wire_dtype
from gacc.launcher.engine.graph import leaves
from gacc.launcher.engine.interface import Setup, local_part
from gacc.launcher.engine.lockstep import BlockOrder
from gacc.launcher.engine.reduction import Routes, Window
from gacc.launcher.errors import InputError
from gacc.launcher.model.agreement import copy_from_first
from gacc.ops.layout import TensorSpec, round_up
from gacc.ops.shard import Piece

log = logging.getLogger(__name__)


class _Comm:
    """Sends FSDP2's collectives through gacc's own. FSDP2 calls these on its side streams, so the waits
    hold up those streams and not the compute stream."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _Gather(_Comm):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: object, async_op: bool = False) -> None:
        self._group.part(output_tensor).copy_(input_tensor)
        self._group.all_gather(output_tensor).wait()


class _Reduce(_Comm):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: object, op: object, async_op: bool = False
    ) -> None:
        self._group.reduce_scatter(input_tensor).wait()
        output_tensor.copy_(self._group.part(input_tensor))


def _own_outputs(block: nn.Module, args: object, output: Any) -> Any:
    """Copies the outputs that cannot bear the hook which gathers a block for backward.

    A view loses it if changed in place, and a weight's is freed. Backward runs the newest node first, so on
    an older one the hook would come too late for what the block made afterwards, such as an auxiliary loss.
    """
    newest = torch._C._autograd._get_sequence_nr() - 1

    def unsafe(x: Any) -> bool:
        if not isinstance(x, Tensor):
            return False
        return isinstance(x, nn.Parameter) or x._is_view() or bool(x.grad_fn and x.grad_fn._sequence_nr() < newest)

    return tree_map_only(unsafe, Tensor.clone, output) if tree_any(unsafe, output) else None


def _refuse_stale(name: str, _: Tensor) -> None:
    raise InputError(
        f"The loss reads {name} through a reference that was kept from before sharding.stage=3 replaced it. "
        "Read it from its module each time, leave that module out of the task's `blocks`, or use sharding.stage=2."
    )


def shardable(
    model: nn.Module, blocks: Sequence[nn.Module], tensors: Sequence[TensorSpec], strays: Collection[str] = ()
) -> Iterator[tuple[nn.Module, list[str], torch.dtype]]:
    """Each block that has something to shard, the names of those parameters, and their working dtype."""
    specs = {tensor.name: tensor for tensor in tensors}
    names = {id(p): name for name, p in model.named_parameters()}
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    homes = Counter(id(p) for block in blocks for p in block.parameters())
    for block in blocks:
        dtypes = {}
        sizes: Counter[torch.dtype] = Counter()
        for p in block.parameters():
            name = names[id(p)]
            if p.dim() and p.numel() and p.is_floating_point() and owners[id(p)] == homes[id(p)] == 1:
                dtypes[name] = specs[name].dtype if name in specs else p.dtype
                sizes[dtypes[name]] += p.numel() * (name in specs)
        for dtype, _ in sizes.most_common(1):
            # FSDP2 casts frozen parameters like the rest, which a frozen norm may not bear.
            chosen = [
                name
                for name, own in dtypes.items()
                if name not in strays and (own == dtype or (name not in specs and model.get_parameter(name).dim() > 1))
            ]
            if chosen:
                yield block, chosen, dtype


class FsdpEngine:
    def __init__(self, setup: Setup) -> None:
        config, mesh, model = setup.config, setup.mesh, setup.root.model
        self.group = mesh.inside()
        safe, strays = mesh.world.share(probe.observe(setup))  # On every rank, as the loss may hold a collective.
        plan = list(shardable(model, [setup.blocks[index] for index in safe], setup.tensors, strays))
        if len(plan) < len(setup.blocks) or not plan:
            log.warning(
                "Stage 3 shards the weights of %d of %d blocks. A block must be an entry of a module list, or come "
                "from the task's `blocks`, and run once for every sample.", len(plan), len(setup.blocks),
            )  # fmt: skip
        self.lockstep = bool(plan)
        self._device_mesh = DeviceMesh.from_group(self.group.process_group, mesh.world.device.type)  # type: ignore[arg-type]
        self._whole: list[dict[str, nn.Parameter]] = []
        self._used: set[str] = set()
        self._called: list[int] = []
        self.path = 0
        for index, (block, names, dtype) in enumerate(plan):
            self._shard(setup, index, block, names, dtype)

        names = [name for _, names, _ in plan for name in names]
        sharded = {name: model.get_parameter(name) for name in names}
        rest = dataclasses.replace(setup, tensors=[tensor for tensor in setup.tensors if tensor.name not in sharded])
        # Reduced after backward: between FSDP2's collectives, the order would depend on what a rank used.
        self._rest = FlatEngine(rest, 1, overlap=False, foreign={id(p) for p in sharded.values()})
        if plan:
            whole = {p for p in model.parameters() if not isinstance(p, DTensor)}
            policy = MixedPrecisionPolicy(cast_forward_inputs=False)
            fully_shard(setup.root, mesh=self._device_mesh, mp_policy=policy, ignored_params=whole)
        self._order = BlockOrder(mesh.world, setup.root, [block for block, _, _ in plan]) if plan else None

        trained = {name: p for name, p in sharded.items() if p.requires_grad}
        self.pieces = self._rest.pieces + self._make_pieces(trained, mesh.world.device)
        self._routes = Routes(mesh, 2, False, 1, wire_dtype(setup))
        self.summary = self._rest.summary | {"sharding": f"stage 3, {len(plan)} blocks over {self.group.size} ranks"}
        if plan and (config.groups.compute_stream or config.accumulation.dtype != "fp32"):
            log.warning("At stage 3, groups.compute_stream and accumulation.dtype apply only outside the blocks.")

    def _shard(self, setup: Setup, index: int, block: Any, names: Sequence[str], dtype: torch.dtype) -> None:
        config, mesh, model = setup.config, setup.mesh, setup.root.model
        chosen = [model.get_parameter(name) for name in names]
        for p in chosen:
            # The shards that FSDP2 keeps are the fp32 masters; it casts as it gathers.
            p.data = p.data.to(mesh.world.device, torch.float32 if p.requires_grad else p.dtype).contiguous()
        copy_from_first(mesh.data(), chosen)
        block.register_forward_hook(_own_outputs)
        fully_shard(
            block,
            mesh=self._device_mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(dtype, wire_dtype(setup), cast_forward_inputs=False),
            ignored_params=set(block.parameters()) - set(chosen),
        )
        for name, replaced in zip(names, chosen, strict=True):
            if replaced.requires_grad:
                replaced.register_hook(functools.partial(_refuse_stale, name))
        block.set_gradient_divide_factor(1.0)
        block.set_force_sum_reduction_for_comms(True)
        block.set_custom_all_gather(_Gather(mesh.inside(index % config.groups.broadcast)))
        block.set_custom_reduce_scatter(_Reduce(mesh.inside(index % config.groups.reduce)))
        # One gather settles where the shards lie, and makes the whole parameters, which FSDP2 then reuses.
        block.unshard()
        self._whole.append({name: p for name in names if (p := model.get_parameter(name)).requires_grad})
        block.reshard()
        for name, p in self._whole[-1].items():
            p.register_post_accumulate_grad_hook(functools.partial(self._note_use, name))
        block.register_forward_pre_hook(functools.partial(self._note_call, index))

    def _make_pieces(self, parameters: dict[str, nn.Parameter], device: torch.device) -> list[Piece]:
        """FSDP2 adds into a `.grad` that is already there, so the gradients can share one buffer."""
        parts = [local_part(p) for p in parameters.values()]
        ends = list(itertools.accumulate((round_up(len(part)) for _, part in parts), initial=0))
        self._grads = torch.zeros(ends[-1], dtype=torch.float32, device=device)
        self._stale = False
        pieces = []
        for (name, p), (offset, master), start in zip(parameters.items(), parts, ends, strict=False):
            assert isinstance(p, DTensor)
            grad = self._grads[start : start + len(master)]
            local = grad.view(p._local_tensor.shape)
            p.grad = DTensor.from_local(local, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())
            if len(master):
                pieces.append(Piece(name, offset, grad, master))
        return pieces

    def _note_use(self, name: str, _: Tensor) -> None:
        self._used.add(name)

    def _note_call(self, index: int, *_: object) -> None:
        if torch.is_grad_enabled():
            self._called.append(index)

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        if self._stale:
            self._grads.zero_()
            self._stale = False
        reached = leaves(output)[0] if output is not None else set()
        for index in self._called:
            # FSDP2 reduces only the gradients that exist, and would mix them up if ranks differed in that.
            unused = [p for p in self._whole[index].values() if id(p) not in reached]
            for p in unused:
                p.grad = torch.zeros_like(p)
            self.path = binascii.crc_hqx(f"{index}:{len(unused) == len(self._whole[index])}".encode(), self.path)
        self._rest.backward(output, gradient, last)
        self._called.clear()

    def local_gradients(self) -> dict[str, Tensor]:
        raise NotImplementedError("stage 3 keeps no unreduced gradients")

    def finish(self) -> set[str]:
        if self._order is not None:
            self._order.end_update()
        used = self._rest.finish() | self._used
        window = Window(0)
        if len(self._grads):
            window.add(self._routes.join_copies(0, self._grads))
        self._used, self._stale = set(), True
        return used

    def publish(self) -> None:
        self._rest.publish()

    def wait(self) -> None:
        self._rest.wait()
