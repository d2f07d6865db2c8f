"""Which weights stage 3 shards, in which buckets, and for which modules it gathers them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from gacc.launcher.engine import probe
from gacc.launcher.engine.interface import Setup
from gacc.launcher.model.parameters import DTYPES, renormalised
from gacc.ops import token_rows
from gacc.ops.layout import Bucket, TensorSpec, lay_out, matches

LARGE = 1 / 16
"""A matrix outside the blocks is sharded if it is at least this share of the largest there."""

_LOOKUPS = nn.Embedding.forward, token_rows.Embedding.forward

Groups = list[list[TensorSpec]]


@dataclass(frozen=True)
class ShardLayout:
    """The buckets whose weights are gathered only while they are in use. The indices count through `buckets`."""

    trained: list[Bucket]
    frozen: list[Bucket]
    modules: Mapping[nn.Module, Sequence[int]]
    """What to gather for the call of each block or lookup."""
    lookups: Collection[nn.Module]
    """The embeddings among `modules`."""
    outside: Collection[int]
    """The matrices outside the blocks."""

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


def lay_out_shards(setup: Setup, found: probe.Findings, embeddings: bool) -> ShardLayout:
    """Gives a bucket to each block's weights of one dtype, and with `embeddings` to each large matrix outside them."""
    specs, trained = _shardable(setup, found.keep_whole), {tensor.name for tensor in setup.tensors}
    in_blocks = Counter(id(p) for block in setup.blocks for p in block.parameters())
    blocks: dict[nn.Module, Groups] = {}
    for block in (setup.blocks[index] for index in found.blocks):
        own = [specs[id(p)] for p in block.parameters() if id(p) in specs and in_blocks[id(p)] == 1]
        if groups := _block_groups([tensor for tensor in own if not tensor.tied], trained):
            blocks[block] = groups

    free = {key: spec for key, spec in specs.items() if key not in in_blocks}
    matrices = _large_matrices(setup.root.model, free) if embeddings else {}
    lookups = {m: [[tensor]] for m, tensor in matrices.items() if type(m).forward in _LOOKUPS}
    outside = {tensor.name: [tensor] for tensor in matrices.values()}
    groups = [*outside.values(), *(group for each in blocks.values() for group in each)]
    groups.sort(key=lambda group: group[0].name not in trained)
    buckets, count = lay_out((), groups, setup.mesh.size("shard")), sum(group[0].name in trained for group in groups)
    index = {group[0].name: place for place, group in enumerate(groups)}
    return ShardLayout(
        trained=buckets[:count],
        frozen=buckets[count:],
        modules={module: [index[group[0].name] for group in each] for module, each in (blocks | lookups).items()},
        lookups=set(lookups),
        outside={index[name] for name in outside},
    )


def _shardable(setup: Setup, keep_whole: Collection[str]) -> dict[int, TensorSpec]:
    """By `id`, the parameters of this pipeline stage that may be sharded."""
    trained, patterns = {tensor.name: tensor for tensor in setup.tensors}, setup.config.sharding.keep_whole
    owners = Counter(id(p) for module in setup.root.model.modules() for p in module.parameters(recurse=False))
    found, changing = {}, set(map(id, renormalised(setup.root.model)))
    for name, p in setup.root.model.named_parameters():
        if name in keep_whole or any(matches(name, pattern) for pattern in patterns) or not p.numel():
            continue
        if id(p) in changing:  # Each rank's lookups change other rows.
            continue
        if name in trained:
            found[id(p)] = trained[name]
        elif not p.requires_grad and p.dtype in DTYPES.values() and name not in setup.elsewhere:
            found[id(p)] = TensorSpec(name, tuple(p.shape), p.dtype, tied=owners[id(p)] > 1)
    return found


def _block_groups(tensors: Iterable[TensorSpec], trained: Collection[str]) -> Groups:
    """A block's tensors by dtype, trained apart from frozen. Vectors alone, such as fp32 norms, are worth no gather."""
    groups: dict[object, list[TensorSpec]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.name in trained), []).append(tensor)
    with_matrices = [group for group in groups.values() if any(len(tensor.shape) > 1 for tensor in group)]
    return with_matrices or list(groups.values())


def _large_matrices(model: nn.Module, specs: Mapping[int, TensorSpec]) -> dict[nn.Module, TensorSpec]:
    keys = {m: id(m._parameters.get("weight")) for m in model.modules() if isinstance(m, nn.Embedding | nn.Linear)}
    matrices = {module: specs[key] for module, key in keys.items() if key in specs}
    least = LARGE * max((tensor.numel for tensor in matrices.values()), default=0)
    return {module: tensor for module, tensor in matrices.items() if tensor.numel >= least}
