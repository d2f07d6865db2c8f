"""What a plan says. Every size is in bytes."""

from dataclasses import astuple, dataclass

from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.plan.hardware import Hardware


@dataclass(frozen=True)
class Memory:
    """One rank's tensors at the moment of an update when they take the most."""

    weights: int
    gradients: int
    optimizer: int
    """Moments, and the masters of low-precision weights."""
    buffers: int
    """Buckets and blocks on their way, and the optimizer's scratch space."""
    activations: int

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @property
    def resident(self) -> int:
        """What stays between updates."""
        return self.weights + self.gradients + self.optimizer


@dataclass(frozen=True)
class Stage:
    """The job at one ZeRO stage. In a pipeline, the memory and buckets are those of the fullest pipeline stage."""

    memory: Memory
    wire: int
    """Bytes sent by all the ranks together for one update."""
    buckets: int
    largest_bucket: int
    sharded_blocks: int
    pipeline_rank: int
    """Which pipeline stage is the fullest."""
    offloaded: int = 0
    """The host memory that `offload.*` takes for a rank, in the pipeline stage that takes the most. Not in `memory`."""


@dataclass(frozen=True)
class Host:
    """The host memory of a node, with all its ranks."""

    start: int
    save: int
    offloaded: int
    """What the offloads take. It is a part of each of the others."""
    needed: int
    """The least that the job runs in. On GPUs that is `start`, since a save with less room only takes longer."""


@dataclass(frozen=True)
class Duration:
    """An estimate of the whole run's updates, with what it rests on."""

    seconds: float
    gpu_hours: float
    updates: int
    tokens: int
    flops_per_token: float
    peak_tflops: float
    mfu: float
    mfu_basis: str
    limit_seconds: int | None
    """The value of `slurm.time`."""


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    batch: Batching
    pipeline_stages: int
    parameters: int
    checkpoint: int
    zero_stage: int
    """The one that the config has."""
    keep_gathered: str
    """What stage 3 is planned with."""
    stages: dict[int, Stage]
    """By ZeRO stage."""
    hosts: dict[int, Host]
    """By ZeRO stage."""
    builds_whole: bool
    """Whether every rank builds the whole model first."""
    duration: Duration | str
    """The estimate, or why there is none."""
    refused: dict[int, str]
    """Why the other stages do not combine with this config."""
    counts_activations: bool
    lines: dict[str, str]
    advice: list[str]
    """Why the job does not fit, and what to try. Empty if it fits, or if there is nothing to fit it in."""
    notes: list[str]

    @property
    def can_shard(self) -> bool:
        """A rank that is alone in its pipeline stage has nobody to shard with, so its ZeRO stages are all alike."""
        return self.hardware.ranks > self.pipeline_stages

    def fits(self, zero_stage: int) -> bool | None:
        """None if the device's memory is not known, unless the host's is too small anyway."""
        holds = self.hardware.holds(self.stages[zero_stage].memory.total, self.hosts[zero_stage].needed)
        return None if holds and self.hardware.limit is None else holds


@dataclass(frozen=True)
class Remedy:
    """A change beyond the speed settings that gacc may choose, with which a layout fits."""

    text: str
    overrides: list[str]
    """Empty if the change is no override."""


@dataclass(frozen=True)
class Fit:
    """The answer of `gacc plan --fit`."""

    fits: bool
    overrides: list[str]
    """Those of the fastest layout that fits, or else of the one that needs the least memory."""
    plan: Plan
    remedies: list[Remedy]
    """What would fit, if no layout does."""
