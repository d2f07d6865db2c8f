"""Config to objects: the one place that knows which strategies combine."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gacc.launcher.cluster import allocator
from gacc.launcher.cluster.mesh import Mesh
from gacc.launcher.cluster.world import World
from gacc.launcher.config import schema
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.load import to_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.engine.interface import Engine, Setup
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.loop import Loop
from gacc.launcher.making import dataset, make_model, make_task, plug
from gacc.launcher.model import agreement, blocks, parameters
from gacc.launcher.model.root import Root
from gacc.launcher.pipeline import split as splitting
from gacc.launcher.pipeline.runner import Pipelined
from gacc.launcher.pipeline.ties import TiedAcrossStages
from gacc.launcher.progress import Progress
from gacc.launcher.samples import Feed, split
from gacc.launcher.sizes import batch_size, describe_batch, group_size, total_steps
from gacc.launcher.strategies.clipping import Clip, GlobalClip, LocalClip
from gacc.launcher.strategies.pipeline import idle_share
from gacc.launcher.strategies.runner import Runner, Sequential
from gacc.launcher.strategies.schedule import checked_rate
from gacc.launcher.tally import Tally
from gacc.launcher.task import has_method
from gacc.ops import backends, fused
from gacc.ops.layout import TensorSpec
from gacc.ops.optimizers import Optimizer
from gacc.ops.shard import Backend, Shard

log = logging.getLogger(__name__)


@dataclass
class Job:
    """Everything that one rank needs to run."""

    config: Config
    mesh: Mesh
    root: Root
    tensors: Sequence[TensorSpec]
    loop: Loop
    train: Feed
    eval: Feed | None
    batch_size: int
    steps: int
    flops_per_token: float | None
    summary: dict[str, str]


def _warn_of_idle_keys(config: Config, precision: str) -> None:
    if config.sharding.stage == 0 and config.groups.broadcast > 1:
        log.warning("groups.broadcast has no effect at sharding.stage=0, where no weights travel")
    if config.sharding.stage == 0 and config.sharding.group_size != "auto" and not config.groups.hierarchical:
        log.warning("sharding.group_size has no effect at sharding.stage=0 without groups.hierarchical")
    if config.pipeline.stages == 1 and config.pipeline != schema.Pipeline():
        log.warning("the pipeline's keys have no effect with pipeline.stages=1")
    scaler = config.scaler
    if isinstance(scaler, schema.AutoScaler) and precision != "fp16":
        defaults = schema.AutoScaler(max_skips=scaler.max_skips)
        if scaler.model_dump() != defaults.model_dump():
            log.warning("scaler=auto does not scale in %s, so its keys have no effect: use scaler=dynamic", precision)


def _shard(
    config: Config,
    world: World,
    engine: Engine,
    optimizer: Optimizer,
    tensors: Sequence[TensorSpec],
    dtype: torch.dtype,
) -> tuple[Shard, Backend, str]:
    try:
        name = backends.choose(config.ops.backend, world.device, sum(tensor.numel for tensor in tensors))
    except backends.BackendError as error:
        raise InputError(str(error)) from None
    backend = backends.load(name)
    if name == "triton" and world.device.type == "cuda":
        try:
            backends.check_kernels(backend, optimizer, engine.pieces, world.device)
            if config.ops.fused:
                backends.check_layers(dtype, world.device)
        except backends.BackendError as error:
            raise GaccError(str(error)) from None
    fused.use("plain" if not config.ops.fused else "kernels" if name == "triton" else "twins")
    rules = parameters.rules(tensors, config.optimizer)
    shard = Shard(
        engine.pieces,
        rules,
        optimizer.moments,
        backend,
        world.device,
        lambda x: engine.group.all_reduce(x).wait(),
    )
    return shard, backend, name


def _clip(config: Config, engine: Engine, ranks: int, backend: Backend) -> Clip:
    if config.clip.after_reduce or config.clip.max_norm is None:
        return GlobalClip(config.clip.max_norm)
    return LocalClip(config.clip.max_norm, ranks, engine.local_gradients, backend)


def describe_pipeline(config: Config, micro_batches: int) -> dict[str, str]:
    try:
        idle = idle_share(plug(config, "pipeline"), config.pipeline.stages, micro_batches)
    except ValueError as error:
        raise InputError(f"pipeline._target_={config.pipeline.target}: {error}.") from None
    return {"pipeline": f"{config.pipeline.stages} stages, idle {idle:.0%} of an update; more micro-batches lower that"}


Running = tuple[Engine, Runner, dict[str, int], dict[str, str]]
"""The engine, the runner, how many pipeline stages hold each parameter, and lines for the plan."""


def _engine(setup: Setup) -> Engine:
    config = setup.config
    compiled = blocks.wrap(setup.root.model, setup.blocks, config.compile, config.activation_checkpointing)
    engine: Engine = plug(config, "sharding").build(replace(setup, compiled=compiled))
    return engine


def _whole(setup: Setup) -> Running:
    engine = _engine(setup)
    return engine, Sequential(setup.root, engine), {}, {}


def _pipelined(setup: Setup, micro_batches: int) -> Running:
    config, mesh, root = setup.config, setup.mesh, setup.root
    pipeline, count, stage = plug(config, "pipeline"), config.pipeline.stages, mesh.pipe().rank
    lines = describe_pipeline(config, micro_batches)
    parts = splitting.split(root.task, root.model, count)
    lines |= parts.describe(setup.tensors, setup.blocks)

    # Ranks of different stages may share a weight, so all must start from the same model.
    agreement.copy_from_first(
        mesh.host(), [p for name, p in root.model.named_parameters() if len(parts.holders[name]) > 1]
    )
    splitting.keep_only(root.model, parts, stage)
    root.stage = parts.stages[stage]
    own = set(root.stage.modules())
    own_blocks = [block for block in setup.blocks if block in own]
    engine = _engine(replace(setup, tensors=parts.tensors(setup.tensors, stage), blocks=own_blocks))
    tied: Any = TiedAcrossStages(engine, mesh, parts.holders)
    holders = {name: len(stages) for name, stages in parts.holders.items()}
    return tied, Pipelined(root, engine, mesh, pipeline), holders, lines


def assemble(config: Config, world: World, progress: Progress | None = None, auto_size: int | None = None) -> Job:
    """A resume gives how far the run has come, and what `batch.size=auto` came to."""
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    facts = agreement.flatten(to_dict(config))
    agreement.require_same(world, {key: value for key, value in facts.items() if key != "launch.nproc"})
    task = make_task(config)
    samples, held_out = dataset(task, "train"), dataset(task, "eval")
    if samples is None:
        raise InputError("The task's dataset('train') has no samples.")
    model = make_model(config, task)
    precision = parameters.choose_precision(config.precision, world.device)
    tensors = parameters.describe(model, parameters.DTYPES[precision])
    lengths = {
        "the number of training samples": len(samples),
        "the number of eval samples": 0 if held_out is None else len(held_out),
    }
    agreement.require_same(world, agreement.model_facts(model) | lengths | {"precision": precision})
    _warn_of_idle_keys(config, precision)

    flops_per_token = task.flops_per_token(model) if has_method(task, "flops_per_token") else None

    check_ranks(config, world.size)
    stages = config.pipeline.stages
    sharers = group_size(config, world.size // stages, world.share(world.local_size))
    mesh = Mesh(world, sharers, config.groups.compute_stream, stages)
    data = mesh.data()
    size = auto_size if auto_size and config.batch.size == "auto" else batch_size(config, data.size)
    steps = total_steps(config, len(samples), size, progress or Progress())
    accumulation, schedule = plug(config, "accumulation"), plug(config, "schedule")
    optimizer, scaler = plug(config, "optimizer"), plug(config, "scaler", precision=precision)

    root = Root(task, model, world.device, parameters.DTYPES[precision])
    setup = Setup(
        config,
        mesh,
        root,
        tensors,
        blocks.find(task, model),
        (),
        plug(config, "bucket"),
        lambda: task.collate([samples[0]], [0]),
    )
    micro_batches = len(split(accumulation, size, data.size)[0])
    engine, runner, holders, lines = _whole(setup) if stages == 1 else _pipelined(setup, micro_batches)
    allocator.settle(on_cpu=world.device.type == "cpu")
    shard, backend, backend_name = _shard(config, world, engine, optimizer, tensors, root.dtype)
    loop = Loop(
        runner=runner,
        engine=engine,
        tally=Tally(mesh, engine, shard, holders),
        clip=_clip(config, engine, data.size, backend),
        scaler=scaler,
        optimizer=optimizer,
        shard=shard,
        rate=lambda step: checked_rate(schedule, config.optimizer.lr, step, steps),
    )

    def feed(source: Sequence[Any], seed: int, shuffle: bool) -> Feed:
        pin = world.device.type == "cuda"
        return Feed(
            task,
            source,
            accumulation,
            seed,
            shuffle,
            data.rank,
            data.size,
            engine.lockstep,
            config.data.workers,
            pin,
        )

    summary = {
        **(task.describe() if has_method(task, "describe") else {}),
        "parameters": f"{sum(tensor.numel for tensor in tensors):,} trainable, in {len(tensors)} tensors",
        "ranks": f"{world.size} on {world.device.type}, {precision}",
        "batch": describe_batch(accumulation, size, data.size),
        "updates": f"{steps:,} ({steps * size / len(samples):.3g} epochs)",
        **engine.summary,
        **lines,
        "optimizer": f"{type(optimizer).__name__}, on the {backend_name} back end",
    }
    return Job(
        config=config,
        mesh=mesh,
        root=root,
        tensors=tensors,
        loop=loop,
        train=feed(samples, config.seed, config.data.shuffle),
        eval=None if held_out is None else feed(held_out, config.seed, False),
        batch_size=size,
        steps=steps,
        flops_per_token=flops_per_token,
        summary=summary,
    )
