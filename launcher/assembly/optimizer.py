"""Building an optimizer, its state on a rank, and what the summary says of its rules."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gacc.launcher.assembly import torch_optimizer
from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.config import plugins, schema
from gacc.launcher.distributed.mesh import SHARDS, STAGE, Axis, Mesh
from gacc.launcher.engine.interface import Engine, Setup
from gacc.launcher.model import parameters
from gacc.ops import backends, muon
from gacc.ops.layout import Bucket, TensorSpec, matches
from gacc.ops.offloaded import OffloadedShard
from gacc.ops.optimizers import Muon, Optimizer, make_shard, moments_of, whole_costs
from gacc.ops.owners import slice_of
from gacc.ops.shard import Shard
from gacc.ops.torch_optimizer import TorchOptimizer
from gacc.ops.whole import Ranks

log = logging.getLogger(__name__)

_SHOWN = 12
"""The most names of tensors that the summary lists."""


class Backends(NamedTuple):
    """The names of what runs the optimizer's passes."""

    device: str
    host: str | None = None
    """None unless the optimizer is offloaded. The device's then takes only the gradient's norm."""


def make_optimizer(config: schema.Config) -> Optimizer:
    kind = plugins.locate(config.optimizer.target, "optimizer")
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
        return torch_optimizer.adapt(kind, config.optimizer, config.seed)
    optimizer: Optimizer = instantiate(config.optimizer, "optimizer")
    return optimizer


def as_begun(whole: Setup, saved: Manifest | None) -> Setup:
    """The model of a run that takes its moments from a checkpoint.

    Muon once took no account of experts: it left their matrices to AdamW, and took a stack of biases for one matrix.
    A run that began so shows it in its moments, and goes on so.
    """
    if saved is None or sorted(saved.moments) != sorted(Muon.moments):
        return whole
    with_momentum = {entry.name for part in saved.parts for entry in part.entries if entry.kind == muon.MOMENTUM}
    left_to_adamw = saved.config["optimizer"].get("adamw") or ()

    def is_as_today(tensor: TensorSpec) -> bool:
        is_taken = len(tensor.shape) == 3 and not any(matches(tensor.name, pattern) for pattern in left_to_adamw)
        return tensor.name not in saved.tensors or is_taken == (tensor.name in with_momentum)

    tensors = [replace(t, stacked=False) if t.stacked and not is_as_today(t) else t for t in whole.tensors]
    return replace(whole, tensors=tensors)


def whole_state_bytes(optimizer: Optimizer, tensors: Iterable[TensorSpec]) -> int:
    """The size of the state that the tensors' owners keep."""
    return sum(map(optimizer.state_bytes, tensors)) if isinstance(optimizer, TorchOptimizer) else 0


def state_bytes(optimizer: Optimizer, tensors: Sequence[TensorSpec], ema: schema.Ema) -> int:
    """The size of the tensors' masters, optimizer state and moving average."""
    copies = 1 if ema.decay is None else 2
    in_pieces = sum(4 * tensor.numel * (copies + len(moments_of(optimizer, tensor))) for tensor in tensors)
    return in_pieces + whole_state_bytes(optimizer, tensors)


def shard_count(setup: Setup, zero_stage: int) -> int:
    """The number of ranks that hold one copy of the state between them."""
    is_sharded = zero_stage > 0 or setup.config.parallel.splits_weights
    return setup.mesh.size(*SHARDS[None]) if is_sharded else 1


def replica_axes(mesh: Mesh, shards: int) -> tuple[Axis, ...]:
    """The axes along which ranks hold the same pieces, when `shards` of them make one copy of the state."""
    if shards == 1:
        return STAGE
    if shards == mesh.size(*SHARDS[None]):
        return ("replica",)
    return ()


def holder_in_group(mesh: Mesh, bucket: Bucket, part: int, shard: int) -> int:
    """The place in a sharding group of the rank that has one shard of one part of a bucket."""
    tensor_ranks = mesh.size("tensor")
    if bucket.split == "tensor":
        return shard * tensor_ranks + part
    if bucket.split == "expert":
        expert_shard, tensor_rank = divmod(shard, tensor_ranks)
        return (expert_shard * mesh.size("expert") + part) * tensor_ranks + tensor_rank
    return shard


def allocate_shard(whole: Setup, stage: Setup, engine: Engine, optimizer: Optimizer, backend: Backends) -> Shard:
    """Gives the engine's pieces their moments. `stage` is this rank's part of the `whole` model."""
    specs = {tensor.name: tensor for tensor in (*whole.tensors, *stage.tensors)}
    for piece in engine.pieces:
        if piece.spec is None:  # A user's own engine need not set it.
            piece.spec = specs[piece.name]
    ranks = _ranks(whole.mesh, engine) if whole_costs(optimizer, whole.tensors) else None
    tensors = list(specs.values())
    rules = parameters.rules(whole.tensors, whole.config.optimizer)
    on_device = backends.load(backend.device)
    device = whole.mesh.world.device

    def sum_across(vector: torch.Tensor) -> None:
        engine.group.all_reduce(vector).wait()

    if backend.host is None:
        return make_shard(optimizer, engine.pieces, tensors, rules, on_device, device, sum_across, ranks)
    both = on_device, backends.load_for_host(backend.host)
    return OffloadedShard(optimizer, engine.pieces, tensors, rules, both, device, sum_across, ranks)


def _ranks(mesh: Mesh, engine: Engine) -> Ranks:
    """Asks the ranks which pieces they hold. The first replica answers for all."""
    axes = replica_axes(mesh, engine.group.size)
    replicas = mesh.group(*axes)
    own = []
    if replicas.rank == 0:
        for piece in engine.pieces:
            assert piece.spec is not None
            own.append((piece.name, slice_of(piece.spec, engine.group.rank, piece.local_offset, len(piece.master))))
    pieces_of_rank = mesh.world.gather(own)
    first_replica = {rank: ranks[0] for ranks in mesh.partition(*axes) for rank in ranks}
    slices = defaultdict(list)
    for rank in engine.group.ranks:
        for name, held in pieces_of_rank[first_replica[rank]]:
            slices[name].append(held)
    return Ranks(dict(slices), engine.group, replicas)


def describe_optimizer(optimizer: Optimizer, backend: Backends) -> str:
    if isinstance(optimizer, TorchOptimizer):
        return f"{torch_optimizer.shown(optimizer)}, on whole tensors"
    return f"{type(optimizer).__name__}, on the {backend.host or backend.device} back end"


def describe_rules(optimizer: Optimizer, tensors: Sequence[TensorSpec]) -> dict[str, str]:
    """The summary's lines on which tensors Muon takes, and which it leaves to AdamW."""
    if not isinstance(optimizer, Muon):
        return {}
    parameters.warn_of_idle("optimizer.adamw", optimizer.adamw, [t.name for t in tensors], "trainable parameter")
    taken = whole_costs(optimizer, tensors)
    if not taken:
        log.warning("Muon takes no tensor, so this run is AdamW's. It takes the trained matrices inside the blocks.")
    in_model_order = tensors[::-1]
    return {
        "Muon takes": _listed([tensor for tensor in in_model_order if tensor in taken]),
        "AdamW takes": _listed([tensor for tensor in in_model_order if tensor not in taken]),
    }


def _listed(tensors: Sequence[TensorSpec]) -> str:
    if not tensors:
        return "nothing"
    names = parameters.without_numbers(tensor.name for tensor in tensors)
    lines = [f"{sum(tensor.numel for tensor in tensors):,} parameters in {len(tensors)} tensors:", *names[:_SHOWN]]
    if len(names) > _SHOWN:
        lines.append(f"and {len(names) - _SHOWN} more")
    return "\n".join(lines)
