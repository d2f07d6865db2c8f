"""Deciding which pipeline stage, bucket and rank holds each tensor. Nothing is allocated or changed."""

import itertools
from dataclasses import dataclass, replace

from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout
from gacc.launcher.errors import InputError
from gacc.launcher.model import frozen_teacher
from gacc.launcher.pipeline.split import Split, split
from gacc.launcher.strategies.pipeline import Pipeline, idle_share
from gacc.launcher.strategies.sharding import Sharding, Zero


@dataclass(frozen=True)
class PipelineLayout:
    """The model's pipeline stages. Without a pipeline it is one stage, with no `split` and no `schedule`."""

    stages: list[Setup]
    """Each stage's tensors and blocks."""
    summary: dict[str, str]
    split: Split | None = None
    schedule: Pipeline | None = None

    def in_flight(self, pipeline_rank: int, micro_batches: int) -> int:
        """The most micro-batches that wait for their backward at once."""
        if self.schedule is None:
            return 1
        order = self.schedule.order(pipeline_rank, len(self.stages), micro_batches)
        return max(itertools.accumulate(1 if kind == "forward" else -1 for kind, _ in order), default=1)


def lay_out_pipeline(whole: Setup, batching: Batching) -> PipelineLayout:
    settings = whole.config.pipeline
    if settings.stages == 1:
        return PipelineLayout([whole], {})
    schedule = instantiate(settings, "pipeline")
    try:
        idle = idle_share(schedule, settings.stages, batching.micro_batches)
    except ValueError as error:
        raise InputError(f"pipeline._target_={settings.target}: {error}.") from None
    parts = split(whole.root.task, whole.root.model, settings.stages)
    summary = {"pipeline": f"{settings.stages} stages, idle {idle:.0%} of an update; more micro-batches lower that"}
    teacher = frozen_teacher.of(whole.root.model)
    of_teacher = set() if teacher is None else set(teacher.modules())
    stages = []
    for pipeline_rank, stage_module in enumerate(parts.stages):
        modules = set(stage_module.modules())
        blocks = {number: block for number, block in enumerate(whole.blocks) if block in modules}
        tensors = parts.tensors(whole.tensors, pipeline_rank)
        elsewhere = parts.elsewhere(pipeline_rank)
        stages.append(replace(whole, tensors=tensors, blocks=list(blocks.values()), elsewhere=elsewhere))
        numbers = [number for number, block in blocks.items() if block not in of_teacher]
        layers = f"layers {min(numbers)} to {max(numbers)}, " if numbers else ""
        summary[f"stage {pipeline_rank}"] = f"{layers}{sum(tensor.numel for tensor in tensors):,} parameters"
    return PipelineLayout(stages, summary, parts, schedule)


def lay_out_stage(sharding: Sharding, setup: Setup) -> EngineLayout | None:
    """One pipeline stage's buckets. None for a user's own `build`, which lays out, allocates and fills by itself."""
    if isinstance(sharding, Zero) and type(sharding).build is Zero.build:
        return sharding.lay_out(setup)
    if axes := setup.config.parallel.in_use:
        raise InputError(
            f"sharding._target_={setup.config.sharding.target} builds an engine of its own, which does not know of "
            f"{axes[0]}. Use gacc's own sharding, or leave that key out."
        )
    return None
