"""A plan as text and as JSON."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from gacc.launcher.io.columns import columns
from gacc.launcher.io.text import printable
from gacc.launcher.plan.hardware import USABLE, Gpu
from gacc.launcher.plan.records import Duration, Plan, Stage


def size(count: float) -> str:
    """A number of bytes, with three digits and a binary unit."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1000 or unit == "TiB":
            break
        count /= 1024
    if unit == "B" or count >= 100:
        return f"{count:.0f} {unit}"
    return f"{count:.1f} {unit}" if count >= 10 else f"{count:.2f} {unit}"


def as_json(plan: Plan) -> dict[str, Any]:
    hardware = plan.hardware
    gpu = hardware.gpu
    stages = {
        str(number): {
            "memory_bytes_per_rank": stage.memory.total,
            "memory_bytes": asdict(stage.memory),
            "host_bytes_per_node": asdict(plan.hosts[number]),
            "wire_bytes_per_step": stage.wire,
            "buckets": stage.buckets,
            "largest_bucket_bytes": stage.largest_bucket,
            "sharded_blocks": stage.sharded_blocks,
            "fullest_pipeline_stage": stage.pipeline_rank,
            "fits": gpu.holds(stage.memory.total) if gpu else None,
        }
        for number, stage in plan.stages.items()
    }
    return {
        "stage": plan.zero_stage,
        "keep_gathered": plan.keep_gathered,
        **stages[str(plan.zero_stage)],
        "activations_counted": plan.counts_activations,
        "ranks": hardware.ranks,
        "nodes": hardware.nodes,
        "device": hardware.device,
        "precision": hardware.precision,
        "gpu_bytes": gpu.memory if gpu else None,
        "parameters": plan.parameters,
        "batch": asdict(plan.batch),
        "checkpoint_bytes": plan.checkpoint,
        "builds_whole_model": plan.builds_whole,
        "duration": None if isinstance(plan.duration, str) else asdict(plan.duration),
        "duration_unknown": plan.duration if isinstance(plan.duration, str) else None,
        "stages": stages,
        "refused_stages": {str(number): why for number, why in plan.refused.items()},
        "lines": plan.lines,
        "notes": plan.notes,
    }


def as_text(plan: Plan) -> str:
    hardware = plan.hardware
    nodes = f" = {hardware.nodes:,} nodes x {hardware.per_node}" if hardware.nodes > 1 else ""
    facts = {
        "ranks": f"{hardware.ranks:,}{nodes}",
        "assumed": f"{hardware.device}, {hardware.precision} ({hardware.reason})",
        **plan.lines,
        "checkpoint": size(plan.checkpoint),
        **_duration(plan.duration),
    }
    refusals = [f"No stage {number}: {why}." for number, why in plan.refused.items()]
    notes = [*refusals, *_verdict(plan), *plan.notes, *_overrun(plan.duration)]
    blocks = [columns(facts.items()), _table(plan), "\n".join(notes)]
    return printable("\n\n".join(filter(None, blocks)))


def _table(plan: Plan) -> str:
    rows: dict[str, Callable[[Stage], object]] = {
        "weights": lambda stage: size(stage.memory.weights),
        "gradients": lambda stage: size(stage.memory.gradients),
        "optimizer state": lambda stage: size(stage.memory.optimizer),
        "buffers": lambda stage: size(stage.memory.buffers),
        "activations": lambda stage: size(stage.memory.activations) if plan.counts_activations else "not counted",
        "peak memory of a rank": lambda stage: size(stage.memory.total),
    }
    if plan.batch.data_ranks < plan.hardware.ranks:
        rows["  in pipeline stage"] = lambda stage: stage.pipeline_rank
    gpu = plan.hardware.gpu
    if gpu is not None:
        rows[f"fits {gpu.name}"] = lambda stage: _fits(gpu, stage, plan.counts_activations)
    rows |= {
        "traffic of an update": lambda stage: size(stage.wire),
        "  for each rank": lambda stage: size(stage.wire / plan.hardware.ranks),
        "buckets": _buckets,
        "  the largest": lambda stage: size(stage.largest_bucket),
    }
    headings = [f"* {number}" if number == plan.zero_stage else str(number) for number in plan.stages]
    table = [["sharding.stage", *headings]]
    for name, cell in rows.items():
        table.append([name, *(str(cell(stage)) for stage in plan.stages.values())])
    table.append(["a node's RAM to start", *(size(host.start) for host in plan.hosts.values())])
    table.append(["  to save", *(size(host.save) for host in plan.hosts.values())])
    return columns(table, numeric=True)


def _fits(gpu: Gpu, stage: Stage, counts_activations: bool) -> str:
    if not gpu.holds(stage.memory.total):
        return "no"
    return "yes" if counts_activations else "perhaps"


def _buckets(stage: Stage) -> str:
    return f"{stage.buckets} + {stage.sharded_blocks} blocks" if stage.sharded_blocks else str(stage.buckets)


def _figure(value: float) -> str:
    """A whole number from 10 on, and two digits below that."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def _time(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{_figure(seconds / length)} {unit}"
    return f"{_figure(seconds)} seconds"


def _duration(run: Duration | str) -> dict[str, str]:
    if isinstance(run, str):
        return {"duration": f"not estimated: {run}"}
    return {
        "work": f"{run.updates:,} updates, {run.tokens:,} tokens of {run.flops_per_token / 1e9:.3g} GFLOPs",
        "duration": f"about {_time(run.seconds)} and {_figure(run.gpu_hours)} GPU-hours, "
        f"at an MFU of {100 * run.mfu:.3g}% ({run.mfu_basis}) of {run.peak_tflops:g} TFLOP/s",
    }


def _overrun(run: Duration | str) -> list[str]:
    if isinstance(run, str) or run.limit_seconds is None or run.seconds <= run.limit_seconds:
        return []
    jobs = math.ceil(run.seconds / run.limit_seconds)
    return [f"The run is longer than slurm.time, so it would save and requeue: about {jobs:,} jobs in all."]


def _verdict(plan: Plan) -> list[str]:
    gpu = plan.hardware.gpu
    if gpu is None or gpu.holds(plan.stages[plan.zero_stage].memory.total):
        return []
    fitting = [number for number, stage in plan.stages.items() if gpu.holds(stage.memory.total)]
    if fitting:
        fix = f"Use sharding.stage={fitting[0]}."
    else:
        frees = "sharding.keep_gathered=none at stage 3, " if plan.keep_gathered != "none" else ""
        fix = (
            f"Try {frees}a lower accumulation.micro_batch or micro_tokens, activation_checkpointing=true, more ranks "
            "or pipeline.stages."
        )
    return [f"Stage {plan.zero_stage} does not fit in {USABLE:.0%} of {size(gpu.memory)}. {fix}"]
