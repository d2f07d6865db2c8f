"""Phase 2, lay out: which pipeline stage, bucket and rank holds each tensor. Nothing is allocated or changed."""

from dataclasses import dataclass, replace

from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout
from gacc.launcher.errors import InputError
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
    stages = []
    for index, stage in enumerate(parts.stages):
        modules = set(stage.modules())
        layers = {number: block for number, block in enumerate(whole.blocks) if block in modules}
        tensors, elsewhere = parts.tensors(whole.tensors, index), parts.elsewhere(index)
        stages.append(replace(whole, tensors=tensors, blocks=list(layers.values()), elsewhere=elsewhere))
        span = f"layers {min(layers)} to {max(layers)}, " if layers else ""
        summary[f"stage {index}"] = f"{span}{sum(tensor.numel for tensor in stages[-1].tensors):,} parameters"
    return PipelineLayout(stages, summary, parts, schedule)


def lay_out_stage(sharding: Sharding, setup: Setup) -> EngineLayout | None:
    """One stage's buckets. None for a user's own `build`, which does phases 2 to 4 itself."""
    return sharding.lay_out(setup) if isinstance(sharding, Zero) and type(sharding).build is Zero.build else None
