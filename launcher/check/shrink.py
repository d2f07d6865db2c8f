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
    """The data- and context-parallel ranks, in multiples of the fewest that the `parallel` keys allow."""

    data: int
    group: int
    """How many of them share one copy of the state. A group that is smaller than one multiple counts as one."""


def _fewer(real: _Ranks, room: int) -> _Ranks:
    """Scales the ranks down to about `room`. Several groups stay several, and so do a group's ranks."""
    if real.data <= room:
        return real
    if real.group in (1, real.data):
        data = max(room, 2)
        return _Ranks(data, min(real.group, data))
    return _Ranks(max(room // 2 * 2, 4), 2)


def _narrower(config: Config, room: int) -> Config:
    """The config with `parallel` sizes that fit in about `room` ranks. Each axis that is in use stays so."""
    for axis, size in config.parallel:
        if size > 1 and config.fewest_ranks > room:
            least = next(factor for factor in range(2, size + 1) if size % factor == 0)
            config = config.override({f"parallel.{axis}": least})
    return config


def _batch(config: Config, data_ranks: int) -> tuple[int, int]:
    """The batch size and accumulation steps: micro-batches of one or two samples, since equal ones hide faults."""
    most = max(MICRO_BATCHES, config.pipeline.stages + 1)
    steps = most if config.accumulation.steps == "auto" else min(config.accumulation.steps, most + 1)
    size = math.ceil(1.5 * data_ranks * steps)
    if config.batch.size != "auto":
        size = min(size, config.batch.size)
    return size, steps


def _real_ranks(config: Config, asked: int | None) -> _Ranks:
    """The ranks of the real job. If only its machine could tell, there are two groups, or two multiples."""
    unit = config.sharding_ranks(config.fewest_ranks)
    ranks = asked
    if ranks is None:
        group_size = 1 if config.sharding.group_size == "auto" else config.sharding.group_size
        groups = 1 if config.fewest_ranks > CPU_RANKS // 2 and config.parallel.in_use else 2
        ranks = config.fewest_ranks * groups * math.lcm(group_size, unit) // unit
    check_ranks(config, ranks)
    group = mesh_axes(config, ranks, ranks // config.slurm.nodes)["shard"]
    return _Ranks(ranks // config.fewest_ranks, math.lcm(group, unit) // unit)


def _is_for_gpus(config: Config, gpus: int) -> bool:
    if config.device == "auto":
        return bool(gpus or config.slurm.gpus)
    return config.device == "cuda"


def shrink(config: Config, gpus: int, most_ranks: int | None = None) -> Shrunk:
    """The config for a machine with that many GPUs, and a line for each change that a user should know of."""
    asked = asked_ranks(config.launch, config.slurm, gpus)
    real = _real_ranks(config, asked)
    narrow = _narrower(config, most_ranks or gpus)
    ranks = _fewer(real, (most_ranks or gpus) // narrow.fewest_ranks)
    on_gpus = ranks.data * narrow.fewest_ranks <= gpus
    if not on_gpus:
        narrow = _narrower(config, most_ranks or CPU_RANKS)
        ranks = _fewer(real, (most_ranks or CPU_RANKS) // narrow.fewest_ranks)
    nproc = ranks.data * narrow.fewest_ranks
    batch_size, steps = _batch(config, narrow.data_ranks(nproc))
    is_one_automatic_group = config.sharding.group_size == "auto" and ranks.group == ranks.data
    group_size = ranks.group * narrow.sharding_ranks(narrow.fewest_ranks)
    overrides = {
        "device": "cuda" if on_gpus else "cpu",
        "ops.backend": config.ops.backend,
        "batch.size": batch_size,
        "accumulation.steps": steps,
        "accumulation.micro_batch": 2,
        "sharding.group_size": "auto" if is_one_automatic_group else group_size,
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
        before = real.group * config.sharding_ranks(config.fewest_ranks)
        changes.append(f"sharding.group_size {before} -> {group_size}")
    for (axis, size), (_, smaller) in zip(config.parallel, narrow.parallel, strict=True):
        if smaller != size:
            changes.append(f"parallel.{axis} {size} -> {smaller}")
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
    return Shrunk(narrow.override(overrides), changes)
