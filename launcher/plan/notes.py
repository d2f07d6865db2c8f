"""The remarks under a plan's table."""

from collections.abc import Iterator

from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.config import schema
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout


def on_branch(config: schema.Config, start: Manifest | None) -> Iterator[str]:
    """Where a branch starts. A missing trunk is no error, since it may be a job that has yet to run."""
    trunk = config.checkpoint.branch_from
    if not trunk:
        return
    if start is None:
        yield f"checkpoint.branch_from={trunk} holds no checkpoint yet. The run fails unless it finds one."
        return
    step = start.progress.step
    steps = config.train.steps
    left = "" if steps is None else f", so train.steps={steps} leaves {max(steps - step, 0):,} to make"
    yield f"The branch goes on after update {step:,}{left}."


def on_nodes(config: schema.Config, ranks: int, on_node: int) -> Iterator[str]:
    tensor = config.parallel.tensor
    if ranks > on_node and on_node % tensor:
        yield (
            f"parallel.tensor={tensor} does not divide a node's {on_node} ranks, so every block's exchanges cross the "
            "network. That is usually slow."
        )


def on_figures(setup: Setup, layout: EngineLayout, batching: Batching, why_guessed: str | None) -> Iterator[str]:
    """What the figures leave out, and settings that waste ranks or have no effect."""
    config = setup.config
    if why_guessed:
        also = ", nor is their traffic between pipeline stages" if config.pipeline.stages > 1 else ""
        if config.parallel.in_use:
            also = ", nor is their traffic between ranks"
        yield f"Activations are not counted{also}: {why_guessed}."
    if batching.size < batching.data_ranks:
        idle = batching.data_ranks - batching.size
        yield f"{idle:,} of {batching.data_ranks:,} data-parallel ranks get no samples. Raise batch.size."
    shortfall = layout.shards.shortfall(setup.blocks) if layout.shards else None
    if shortfall:
        yield shortfall
    if config.sharding.stage < 3 and config.sharding.keep_gathered != "none":
        yield f"sharding.keep_gathered={config.sharding.keep_gathered} has an effect only at stage 3."
    if config.compile:
        yield "Activations are those without compile, which usually keeps fewer."
    if config.cuda_graphs:
        yield "CUDA graphs keep their activations' memory for good, so an evaluation's comes on top of these figures."
    if config.sharding.target != schema.Sharding().target:
        yield f"The figures are for gacc's own stages, not for sharding._target_={config.sharding.target}."
    if "ntasks" in str(config.slurm.extra):
        yield "The task counts in slurm.extra are not read: the ranks are those of launch.nproc or the GPUs."
