"""Which bucket holds each tensor. Nothing is allocated here, so `gacc plan` runs it as it is."""

from dataclasses import dataclass, replace

from gacc.launcher.distributed.mesh import DATA
from gacc.launcher.engine import probe
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.shard_layout import ShardLayout, lay_out_shards
from gacc.launcher.errors import InputError
from gacc.launcher.model.parameters import DTYPES
from gacc.ops.layout import Bucket, lay_out


@dataclass(frozen=True)
class EngineLayout:
    buckets: list[Bucket]
    """The buckets whose weights every rank keeps whole."""
    zero_stage: int
    """Their sharding stage, 0 to 2."""
    overlap: bool = True
    """Whether they may be reduced during backward."""
    shards: ShardLayout | None = None
    """The other buckets, or None below stage 3."""

    @property
    def all_buckets(self) -> list[Bucket]:
        return self.buckets + (self.shards.buckets if self.shards else [])


def lay_out_engine(setup: Setup, stage: int, on_meta: bool | None = None, trial: bool = True) -> EngineLayout:
    """Lays out the buckets. Stage 3 shards all it can of a model `on_meta`, and else what a `trial` finds safe."""
    if stage < 3 or setup.mesh.size("shard") == 1:
        return EngineLayout(lay_out_buckets(setup, min(stage, 2)), min(stage, 2))
    on_meta = any(p.is_meta for p in setup.root.model.parameters()) if on_meta is None else on_meta
    # On every rank, as the loss may hold a collective.
    found = probe.observe(setup) if trial and not on_meta else probe.unchecked(setup)
    found, asked = setup.mesh.world.gather(found)[setup.mesh.group(*DATA).ranks[0]], setup.config.sharding.embeddings
    # A task that has not opted in may use what lies outside its blocks in ways that depend on the data.
    shards = lay_out_shards(setup, found, embeddings=on_meta if asked == "auto" else asked)
    sharded = {tensor.name for bucket in shards.trained for tensor in bucket.tensors}
    rest = replace(setup, tensors=[tensor for tensor in setup.tensors if tensor.name not in sharded])
    # No overlap: between the gathers, the order of these reductions would depend on what a rank used.
    return EngineLayout(lay_out_buckets(rest, 1), 1, overlap=False, shards=shards)


def lay_out_buckets(setup: Setup, stage: int) -> list[Bucket]:
    ranks = setup.mesh.size("shard") if stage or setup.config.groups.hierarchical else 1
    groups = setup.bucketing.group(setup.tensors, DTYPES[setup.config.accumulation.dtype].itemsize)
    try:
        buckets = lay_out(setup.tensors, groups, ranks)
    except ValueError as error:
        raise InputError(f"bucket._target_={setup.config.bucket.target}: {error}.") from None
    if stage:
        return buckets
    # Padded for a hierarchical reduction, but every rank owns the whole.
    return [replace(bucket, shard_numel=bucket.numel, ranks=1) for bucket in buckets]
