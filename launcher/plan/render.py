"""A plan as text and as JSON."""

import math
import shlex
from dataclasses import asdict
from typing import Any

from gacc.launcher.io.columns import columns
from gacc.launcher.io.text import printable
from gacc.launcher.plan.records import Duration, Fit, Plan, Remedy, Stage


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
            "host_bytes_per_node": {"start": plan.hosts[number].start, "save": plan.hosts[number].save},
            "offloaded_bytes_per_rank": stage.offloaded,
            "offloaded_bytes_per_node": plan.hosts[number].offloaded,
            "wire_bytes_per_step": stage.wire,
            "buckets": stage.buckets,
            "largest_bucket_bytes": stage.largest_bucket,
            "sharded_blocks": stage.sharded_blocks,
            "fullest_pipeline_stage": stage.pipeline_rank,
            "fits": plan.fits(number),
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
        "ram_bytes": hardware.ram,
        "parameters": plan.parameters,
        "batch": asdict(plan.batch),
        "checkpoint_bytes": plan.checkpoint,
        "builds_whole_model": plan.builds_whole,
        "duration": None if isinstance(plan.duration, str) else asdict(plan.duration),
        "duration_unknown": plan.duration if isinstance(plan.duration, str) else None,
        "stages": stages,
        "refused_stages": {str(number): why for number, why in plan.refused.items()},
        "lines": plan.lines,
        "advice": plan.advice,
        "notes": plan.notes,
    }


def fit_as_json(fit: Fit) -> dict[str, Any]:
    answer = {
        "fits": fit.fits,
        "overrides": fit.overrides if fit.fits else None,
        "least_memory_overrides": None if fit.fits else fit.overrides,
        "remedies": [asdict(remedy) for remedy in fit.remedies],
    }
    return as_json(fit.plan) | {"fit": answer}


def fit_as_text(fit: Fit) -> str:
    words = shlex.join(fit.overrides)
    verb = "fits" if fit.plan.counts_activations else "fits, without counting activations"
    if not fit.fits:
        layout = f"the one that needs the least memory: {words}" if words else "the config as it is."
        lines = [f"No layout fits. This plan is for {layout}", *map(_remedy, fit.remedies)]
    elif words:
        lines = [f"This plan is for the fastest layout that {verb}. Add these overrides:", words]
    else:
        lines = [f"The config as it is {verb}. It needs no overrides."]
    return "\n".join([as_text(fit.plan), "", *map(printable, lines)])


def _remedy(remedy: Remedy) -> str:
    if not remedy.overrides:
        return f"- {remedy.text}"
    return f"- {remedy.text} --fit finds a layout with: {shlex.join(remedy.overrides)}"


def as_text(plan: Plan) -> str:
    hardware = plan.hardware
    nodes = f" = {hardware.nodes:,} nodes x {hardware.per_node}" if hardware.nodes > 1 else ""
    ram = f"; {size(hardware.ram)} of RAM in a node" if hardware.ram else ""
    facts = {
        "ranks": f"{hardware.ranks:,}{nodes}",
        "assumed": f"{hardware.device}, {hardware.precision} ({hardware.reason}){ram}",
        **plan.lines,
        "checkpoint": size(plan.checkpoint),
        **_duration(plan.duration),
    }
    refusals = [f"No stage {number}: {why}." for number, why in plan.refused.items() if plan.can_shard]
    notes = [*refusals, *plan.advice, *plan.notes, *_overrun(plan.duration)]
    blocks = [columns(facts.items()), _table(plan), "\n".join(notes)]
    return printable("\n\n".join(filter(None, blocks)))


def _table(plan: Plan) -> str:
    shown = list(plan.stages) if plan.can_shard else [plan.zero_stage]
    cells = [_column(plan, zero_stage) for zero_stage in shown]
    return columns([[name, *(column[name] for column in cells)] for name in cells[0]], numeric=True)


def _column(plan: Plan, zero_stage: int) -> dict[str, str]:
    """One ZeRO stage's cells, by the name of their row."""
    hardware = plan.hardware
    stage = plan.stages[zero_stage]
    host = plan.hosts[zero_stage]
    cells = {
        "sharding.stage": f"* {zero_stage}" if zero_stage == plan.zero_stage else str(zero_stage),
        "weights": size(stage.memory.weights),
        "gradients": size(stage.memory.gradients),
        "optimizer state": size(stage.memory.optimizer),
        "buffers": size(stage.memory.buffers),
        "activations": size(stage.memory.activations) if plan.counts_activations else "not counted",
        "peak memory of a rank": size(stage.memory.total),
    }
    if plan.pipeline_stages > 1:
        cells["  in pipeline stage"] = str(stage.pipeline_rank)
    if hardware.limit is not None:
        cells[f"fits {hardware.gpu.name if hardware.gpu else 'the RAM'}"] = _fits(plan, zero_stage)
    if hardware.ranks > 1:
        cells["traffic of an update"] = size(stage.wire)
        cells["  for each rank"] = size(stage.wire / hardware.ranks)
    cells["buckets"] = _buckets(stage)
    cells["  the largest"] = size(stage.largest_bucket)
    cells["a node's RAM to start"] = size(host.start)
    cells["  to save"] = size(host.save)
    if any(each.offloaded for each in plan.hosts.values()):
        cells["  offloaded, in both"] = size(host.offloaded)
    return cells


def _fits(plan: Plan, zero_stage: int) -> str:
    if not plan.fits(zero_stage):
        return "no"
    return "yes" if plan.counts_activations else "perhaps"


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
