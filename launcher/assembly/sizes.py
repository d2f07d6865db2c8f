"""The arithmetic of a job: its mesh, its batch and its updates. Nothing here imports torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config import schema
from gacc.launcher.strategies.accumulation import Accumulation, checked_split

if TYPE_CHECKING:
    from gacc.launcher.distributed.mesh import Axis


def mesh_axes(config: schema.Config, ranks: int, on_node: int) -> "dict[Axis, int]":
    """The sizes that a `Mesh` takes."""
    shard = config.group_size(ranks, on_node)
    parallel = config.parallel
    return {
        "pipeline": config.pipeline.stages,
        "replica": config.sharding_ranks(ranks) // shard,
        "shard": shard,
        "tensor": parallel.tensor,
        "context": parallel.context,
        "expert": parallel.expert,
    }


def resolve_split(accumulation: schema.Accumulation, size: int, has_batch_norm: bool) -> schema.Accumulation:
    """The settings with a number for `micro_batch`. Under `auto`, BatchNorm gets a rank's samples all at once."""
    is_whole = has_batch_norm and accumulation.micro_batch == "auto"
    return accumulation.model_copy(update={"micro_batch": size if is_whole else accumulation.samples})


def total_steps(train: schema.Train, samples: int | None, size: int, progress: Progress) -> int:
    if train.steps:
        return train.steps
    assert samples is not None
    left = (train.epochs or 1) * samples - progress.trained
    return max(progress.step + math.ceil(round(left / size, 9)), 1)


@dataclass(frozen=True)
class Batching:
    """How the samples of an update are divided."""

    size: int
    data_ranks: int
    micro_batches: int
    largest_micro_batch: int

    @classmethod
    def of(cls, accumulation: Accumulation, size: int, data_ranks: int) -> "Batching":
        sizes = checked_split(accumulation, size, data_ranks)
        return cls(size, data_ranks, len(sizes[0]), max(map(max, sizes)))

    def __str__(self) -> str:
        is_even = self.data_ranks * self.micro_batches * self.largest_micro_batch == self.size
        largest = str(self.largest_micro_batch) if is_even else f"at most {self.largest_micro_batch}"
        return f"{self.size} samples = {self.data_ranks} ranks x {self.micro_batches} micro-batches x {largest}"


def asked_ranks(launch: schema.Launch, slurm: schema.Slurm, gpus: int) -> int | None:
    """The ranks of the real job, if this machine has `gpus`. None if only the job's own machine could tell."""
    if launch.nproc != "auto":
        return slurm.nodes * launch.nproc
    if slurm.gpus:
        return slurm.nodes * slurm.gpus
    if gpus:
        return slurm.nodes * gpus
    return slurm.nodes if slurm.nodes > 1 else None
