"""A config made small enough for this machine, with its strategies kept."""

import math
from typing import NamedTuple

from gacc.launcher.assembly.sizes import asked_ranks, mesh_axes
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.schema import Config, Muon

CPU_RANKS = 4
MICRO_BATCHES = 3


class Shrunk(NamedTuple):
    config: Config
    changes: list[str]


class _Ranks(NamedTuple):
    data: int
    """The data-parallel ranks."""
    group: int
    """How many of them share one copy of the state."""


def _fewer(real: _Ranks, room: int) -> _Ranks:
    """Scales the ranks down to about `room`. Several groups stay several, and so do a group's ranks."""
    if real.data <= room:
        return real
    if real.group in (1, real.data):
        data = max(room, 2)
        return _Ranks(data, min(real.group, data))
    return _Ranks(max(room // 2 * 2, 4), 2)


def _batch(config: Config, data_ranks: int) -> tuple[int, int]:
    """The batch size and accumulation steps: micro-batches of one or two samples, since equal ones hide faults."""
    most = max(MICRO_BATCHES, config.pipeline.stages + 1)
    steps = most if config.accumulation.steps == "auto" else min(config.accumulation.steps, most + 1)
    size = math.ceil(1.5 * data_ranks * steps)
    if config.batch.size != "auto":
        size = min(size, config.batch.size)
    return size, steps


def _real_ranks(config: Config, asked: int | None) -> _Ranks:
    """The ranks of the real job. If only its machine could tell, there are two groups, or two ranks."""
    stages = config.pipeline.stages
    ranks = asked
    if ranks is None:
        group_size = 1 if config.sharding.group_size == "auto" else config.sharding.group_size
        ranks = stages * 2 * group_size
    check_ranks(config, ranks)
    return _Ranks(ranks // stages, mesh_axes(config, ranks, ranks // config.slurm.nodes)["shard"])


def _is_for_gpus(config: Config, gpus: int) -> bool:
    if config.device == "auto":
        return bool(gpus or config.slurm.gpus)
    return config.device == "cuda"


def shrink(config: Config, gpus: int, most_ranks: int | None = None) -> Shrunk:
    """The config for a machine with that many GPUs, and a line for each change that a user should know of."""
    stages = config.pipeline.stages
    asked = asked_ranks(config.launch, config.slurm, gpus)
    real = _real_ranks(config, asked)
    ranks = _fewer(real, (most_ranks if most_ranks else gpus) // stages)
    on_gpus = ranks.data * stages <= gpus
    if not on_gpus:
        ranks = _fewer(real, (most_ranks if most_ranks else CPU_RANKS) // stages)
    nproc = ranks.data * stages
    batch_size, steps = _batch(config, ranks.data)
    is_one_automatic_group = config.sharding.group_size == "auto" and ranks.group == ranks.data
    overrides = {
        "device": "cuda" if on_gpus else "cpu",
        "ops.backend": config.ops.backend,
        "batch.size": batch_size,
        "accumulation.steps": steps,
        "accumulation.micro_batch": 2,
        "sharding.group_size": "auto" if is_one_automatic_group else ranks.group,
        "launch.nproc": nproc,
        "launch.max_restarts": 0,
        "data.workers": 0,
        "run.dir": None,
    }

    changes = []
    if batch_size != config.batch.size:
        changes.append(f"batch.size {config.batch.size} -> {batch_size}")
    if steps != config.accumulation.steps:
        changes.append(f"accumulation.steps {config.accumulation.steps} -> {steps}")
    if nproc != asked:
        changes.append(f"ranks {'auto' if asked is None else asked} -> {nproc}")
    if real.group not in (ranks.group, real.data):
        changes.append(f"sharding.group_size {real.group} -> {ranks.group}")
    if not on_gpus and _is_for_gpus(config, gpus):
        changes.append("GPUs -> CPU")
        if config.precision == "auto":
            changes.append("precision auto -> fp32 (name bf16 or fp16 to check that)")
        if config.ops.backend == "triton":
            overrides["ops.backend"] = "auto"
            changes.append("ops.backend triton -> auto")
    if config.run.dir or config.checkpoint.init_from or config.checkpoint.branch_from:
        changes.append("the task's first weights, not a checkpoint's")
    if isinstance(config.optimizer, Muon) and config.optimizer.ns_dtype == "auto":  # bf16's noise would hide faults.
        overrides["optimizer.ns_dtype"] = "fp32"
        changes.append("optimizer.ns_dtype auto -> fp32 (name bf16 to check that)")
    return Shrunk(config.override(overrides), changes)
