"""Which bucket holds each tensor. Nothing is allocated here, so `gacc plan` runs it as it is."""

from dataclasses import dataclass, replace

from gacc.launcher.distributed.mesh import SHARDS, STAGE
from gacc.launcher.engine import probe
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.shard_layout import ShardLayout, lay_out_shards, shard_counts
from gacc.launcher.errors import InputError
from gacc.launcher.model.parameters import DTYPES
from gacc.ops.layout import Bucket, TensorSpec, lay_out
from gacc.ops.placement import SplitAxis


@dataclass(frozen=True)
class EngineLayout:
    buckets: list[Bucket]
    """The buckets whose weights every rank keeps whole."""
    zero_stage: int
    """Their ZeRO stage, 0 to 2."""
    overlap: bool = True
    """Whether they may be reduced during backward."""
    shards: ShardLayout | None = None
    """The other buckets, or None below stage 3."""

    @property
    def all_buckets(self) -> list[Bucket]:
        if self.shards is None:
            return list(self.buckets)
        return self.buckets + self.shards.buckets


def lay_out_engine(setup: Setup, zero_stage: int, on_meta: bool | None = None, trial: bool = True) -> EngineLayout:
    """Lays out the buckets. Stage 3 shards all it can of a model `on_meta`, and else what a `trial` finds safe."""
    if setup.config.parallel.splits_weights:
        # The ranks that split some tensors shard the state of the others. One group then has each element just once.
        zero_stage = max(zero_stage, 1)
    if zero_stage < 3 or setup.mesh.size(*SHARDS[None]) == 1:
        flat_stage = min(zero_stage, 2)
        return EngineLayout(lay_out_buckets(setup, flat_stage), flat_stage)
    if on_meta is None:
        on_meta = any(parameter.is_meta for parameter in setup.root.model.parameters())

    # Every rank runs the trial, since the loss may hold a collective. All then take the first rank's findings.
    # A model that the ranks split cannot run on the host, and its task has vouched for its loss.
    is_tried = trial and not on_meta and not setup.config.parallel.in_use
    own_findings = probe.observe(setup) if is_tried else probe.unchecked(setup)
    first_rank = setup.mesh.group(*STAGE).ranks[0]
    findings = setup.mesh.world.gather(own_findings)[first_rank]

    embeddings = setup.config.sharding.embeddings
    if embeddings == "auto":
        # A task with no meta build may use what lies outside its blocks in ways that depend on the data.
        embeddings = on_meta
    shards = lay_out_shards(setup, findings, embeddings)

    sharded = {tensor.name for bucket in shards.trained for tensor in bucket.tensors}
    rest = replace(setup, tensors=[tensor for tensor in setup.tensors if tensor.name not in sharded])
    # No overlap: between the gathers, the order of these reductions would depend on what a rank used.
    return EngineLayout(lay_out_buckets(rest, 1), 1, overlap=False, shards=shards)


def lay_out_buckets(setup: Setup, zero_stage: int) -> list[Bucket]:
    """The buckets of stages 0 to 2."""
    is_scattered = zero_stage > 0 or setup.config.groups.hierarchical
    ranks = shard_counts(setup.mesh) if is_scattered else 1
    try:
        buckets = lay_out(setup.tensors, _group(setup), ranks)
    except ValueError as error:
        raise InputError(f"bucket._target_={setup.config.bucket.target}: {error}.") from None
    if zero_stage > 0:
        return buckets
    # They are padded for a hierarchical reduction, but at stage 0 every rank owns the whole of each.
    return [replace(bucket, shard_numel=bucket.numel, ranks=1) for bucket in buckets]


def _group(setup: Setup) -> list[list[TensorSpec]]:
    """The tensors of each bucket. Those that are split in different ways never share one."""
    itemsize = DTYPES[setup.config.accumulation.dtype].itemsize
    kinds: dict[SplitAxis | None, list[TensorSpec]] = {}
    for tensor in setup.tensors:
        kinds.setdefault(tensor.split, []).append(tensor)
    groups = [group for tensors in kinds.values() for group in setup.bucketing.group(tensors, itemsize) if group]
    if len(kinds) > 1:
        places = {tensor.name: place for place, tensor in enumerate(setup.tensors)}
        groups.sort(key=lambda group: max(places[tensor.name] for tensor in group))
    return groups
