"""Which weights stage 3 shards, in which buckets, and for which modules it gathers them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from gacc.launcher.distributed.mesh import SHARDS, Mesh
from gacc.launcher.engine import probe
from gacc.launcher.engine.interface import Setup
from gacc.launcher.model import placements, quantised
from gacc.launcher.model.parameters import DTYPES, renormalised
from gacc.ops import token_rows
from gacc.ops.layout import Bucket, TensorSpec, lay_out, matches
from gacc.ops.placement import SplitAxis
from gacc.ops.torch_private import own_parameters

LARGE = 1 / 16
"""A matrix outside the blocks is sharded if it is at least this share of the largest there."""

_LOOKUPS = nn.Embedding.forward, token_rows.Embedding.forward

Groups = list[list[TensorSpec]]
"""Each group of tensors becomes one bucket."""


@dataclass(frozen=True)
class ShardLayout:
    """The buckets whose weights are gathered only while they are in use. The indices count through `buckets`."""

    trained: list[Bucket]
    frozen: list[Bucket]
    modules: Mapping[nn.Module, Sequence[int]]
    """What to gather for the call of each block or lookup."""
    lookups: Collection[nn.Module]
    """The embeddings among `modules`, whose backward does not read their weight."""
    outside: Collection[int]
    """The buckets of the matrices outside the blocks."""

    @property
    def buckets(self) -> list[Bucket]:
        return self.trained + self.frozen

    @property
    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules if module not in self.lookups]

    def shortfall(self, blocks: Sequence[nn.Module]) -> str | None:
        """A warning if some of `blocks` stay whole."""
        if self.buckets and len(self.blocks) == len(blocks):
            return None
        return (
            f"Stage 3 shards the weights of {len(self.blocks)} of {len(blocks)} blocks. A block must be an entry of a "
            "module list, or come from the task's `blocks`, and run once for every sample."
        )


def shard_counts(mesh: Mesh) -> dict[SplitAxis | None, int]:
    """The number of ranks that share a bucket, by its split."""
    return {split: mesh.size(*axes) for split, axes in SHARDS.items()}


def lay_out_shards(setup: Setup, findings: probe.Findings, embeddings: bool) -> ShardLayout:
    """Gives a bucket to each block's weights of one dtype, and with `embeddings` to each large matrix outside them."""
    specs = _shardable(setup, findings.keep_whole)
    trained_names = {tensor.name for tensor in setup.tensors}
    blocks_holding = Counter(id(p) for block in setup.blocks for p in block.parameters())

    groups_of: dict[nn.Module, Groups] = {}
    for index in findings.blocks:
        block = setup.blocks[index]
        own = [specs[id(p)] for p in block.parameters() if id(p) in specs and blocks_holding[id(p)] == 1]
        block_groups = _block_groups([tensor for tensor in own if not tensor.tied], trained_names)
        if block_groups:
            groups_of[block] = block_groups

    matrices: dict[nn.Module, TensorSpec] = {}
    if embeddings:
        not_in_blocks = {key: spec for key, spec in specs.items() if key not in blocks_holding}
        matrices = _large_matrices(setup.root.model, not_in_blocks)
    outside = list(dict.fromkeys(matrices.values()))  # A tied matrix has several modules.

    groups = [[tensor] for tensor in outside]
    for block_groups in groups_of.values():
        groups += block_groups
    trained = [group for group in groups if group[0].name in trained_names]
    frozen = [group for group in groups if group[0].name not in trained_names]
    bucket_of = {group[0].name: index for index, group in enumerate(trained + frozen)}

    modules = {block: [bucket_of[group[0].name] for group in each] for block, each in groups_of.items()}
    lookups = {module: tensor for module, tensor in matrices.items() if type(module).forward in _LOOKUPS}
    for module, tensor in lookups.items():
        modules[module] = [bucket_of[tensor.name]]
    ranks = shard_counts(setup.mesh)
    return ShardLayout(
        trained=lay_out((), trained, ranks),
        frozen=lay_out((), frozen, ranks),
        modules=modules,
        lookups=set(lookups),
        outside={bucket_of[tensor.name] for tensor in outside},
    )


def _shardable(setup: Setup, keep_whole: Collection[str]) -> dict[int, TensorSpec]:
    """By `id`, the parameters of this pipeline stage that may be sharded."""
    model = setup.root.model
    trained = {tensor.name: tensor for tensor in setup.tensors}
    patterns = setup.config.sharding.keep_whole
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    changed_by_lookups = set(map(id, renormalised(model)))
    packed = quantised.part_names(quantised.forms(model))
    placed = placements.of(model)
    found = {}
    for name, p in model.named_parameters():
        if name in keep_whole or any(matches(name, pattern) for pattern in patterns) or not p.numel():
            continue
        if id(p) in changed_by_lookups:  # Each rank's lookups change other rows.
            continue
        if name in trained:
            found[id(p)] = trained[name]
        elif not p.requires_grad and (p.dtype in DTYPES.values() or name in packed) and name not in setup.elsewhere:
            placement = placed.get(name)
            shape = tuple(p.shape) if placement is None else placement.shape
            found[id(p)] = TensorSpec(name, shape, p.dtype, tied=owners[id(p)] > 1, placement=placement)
    return found


def _block_groups(tensors: Iterable[TensorSpec], trained: Collection[str]) -> Groups:
    """A block's tensors by dtype and split, with the trained apart from the frozen.

    A group with only vectors, such as fp32 norms, is not worth a gather. It stays whole, unless the block has no other.
    """
    groups: dict[object, list[TensorSpec]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.split, tensor.name in trained), []).append(tensor)
    with_matrices = [group for group in groups.values() if any(len(tensor.shape) > 1 for tensor in group)]
    if with_matrices:
        return with_matrices
    return list(groups.values())


def _large_matrices(model: nn.Module, specs: Mapping[int, TensorSpec]) -> dict[nn.Module, TensorSpec]:
    """The Embedding and Linear layers whose weight is in `specs` and is large, each with that weight."""
    matrices: dict[nn.Module, TensorSpec] = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Linear):
            key = id(own_parameters(module).get("weight"))
            if key in specs:
                matrices[module] = specs[key]
    least = LARGE * max((tensor.numel for tensor in matrices.values()), default=0)
    return {module: tensor for module, tensor in matrices.items() if tensor.numel >= least}
