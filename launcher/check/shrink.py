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


def _fewer(data: int, group: int, room: int) -> tuple[int, int]:
    """Scales data-parallel ranks and group size down. Several groups stay several, and so do a group's ranks."""
    if data <= room:
        return data, group
    if group in (1, data):
        ranks = max(room, 2)
        return ranks, min(group, ranks)
    return max(room // 2 * 2, 4), 2


def _batch(config: Config, data: int) -> tuple[int, int]:
    """The batch size and accumulation steps: micro-batches of one or two samples, since equal ones hide faults."""
    most = max(MICRO_BATCHES, config.pipeline.stages + 1)
    steps = most if config.accumulation.steps == "auto" else min(config.accumulation.steps, most + 1)
    size = math.ceil(1.5 * data * steps)
    return size if config.batch.size == "auto" else min(size, config.batch.size), steps


def shrink(config: Config, gpus: int, most_ranks: int | None = None) -> Shrunk:
    stages, size = config.pipeline.stages, config.sharding.group_size
    asked = asked_ranks(config.launch, config.slurm, gpus)
    ranks = asked or stages * 2 * (1 if size == "auto" else size)
    check_ranks(config, ranks)
    real = ranks // stages, mesh_axes(config, ranks, ranks // config.slurm.nodes)["shard"]
    data, group = _fewer(*real, (most_ranks or gpus) // stages)
    on_gpus = data * stages <= gpus
    if not on_gpus:
        data, group = _fewer(*real, (most_ranks or CPU_RANKS) // stages)
    batch, steps = _batch(config, data)

    changes = []
    if batch != config.batch.size:
        changes.append(f"batch.size {config.batch.size} -> {batch}")
    if steps != config.accumulation.steps:
        changes.append(f"accumulation.steps {config.accumulation.steps} -> {steps}")
    if data * stages != asked:
        changes.append(f"ranks {asked or 'auto'} -> {data * stages}")
    if group != real[1] and real[1] != real[0]:
        changes.append(f"sharding.group_size {real[1]} -> {group}")
    backend = config.ops.backend
    if not on_gpus and config.device != "cpu" and (gpus or config.device == "cuda" or config.slurm.gpus):
        changes.append("GPUs -> CPU")
        if config.precision == "auto":
            changes.append("precision auto -> fp32 (name bf16 or fp16 to check that)")
        if backend == "triton":
            changes.append("ops.backend triton -> auto")
            backend = "auto"
    if config.run.dir or config.checkpoint.init_from or config.checkpoint.branch_from:
        changes.append("the task's first weights, not a checkpoint's")

    small = {
        "device": "cuda" if on_gpus else "cpu",
        "ops.backend": backend,
        "batch.size": batch,
        "accumulation.steps": steps,
        "accumulation.micro_batch": 2,
        "sharding.group_size": "auto" if group == data and size == "auto" else group,
        "launch.nproc": data * stages,
        "launch.max_restarts": 0,
        "data.workers": 0,
        "run.dir": None,
    }
    if isinstance(config.optimizer, Muon) and config.optimizer.ns_dtype == "auto":  # bf16's noise would hide faults.
        small["optimizer.ns_dtype"] = "fp32"
        changes.append("optimizer.ns_dtype auto -> fp32 (name bf16 to check that)")
    return Shrunk(config.override(small), changes)
