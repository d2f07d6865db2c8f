"""Building one rank's `Job` from a config. `build_job` runs the four phases in order."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from gacc.launcher.assembly import allocate, dropout, sizes, token_rows, torch_optimizer
from gacc.launcher.assembly.callbacks import build_callbacks
from gacc.launcher.assembly.describe import describe
from gacc.launcher.assembly.instantiate import (
    describe_model,
    eval_samples,
    first_weights,
    instantiate,
    make_task,
    size_of,
    training_samples,
)
from gacc.launcher.assembly.layout import lay_out_pipeline, lay_out_stage
from gacc.launcher.assembly.loaders import data_facts, example_batch, make_loader, place_samples
from gacc.launcher.assembly.lora import describe_adapter, fill_frozen, summary
from gacc.launcher.assembly.optimizer import allocate_shard, describe_optimizer, describe_rules, make_optimizer
from gacc.launcher.assembly.schedule import describe_schedule, fit_schedule
from gacc.launcher.checkpoint.base import Base
from gacc.launcher.checkpoint.manifest import Adapter, Manifest
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.checkpoint.state import TrainState
from gacc.launcher.cluster import allocator
from gacc.launcher.config import checks
from gacc.launcher.config.load import flatten, to_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.agreement import model_facts, require_same
from gacc.launcher.distributed.mesh import DATA, Mesh
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.changes import WeightChanges
from gacc.launcher.engine.interface import fill_engine
from gacc.launcher.model import batch_norm, frozen, lora, meta
from gacc.launcher.model.first_weights import FirstWeights
from gacc.launcher.model.modes import evaluating
from gacc.launcher.model.parameters import DTYPES, choose_precision, warn_of_idle
from gacc.launcher.model.root import Root
from gacc.launcher.model.weights import ModelWeights
from gacc.launcher.strategies import batch_loss
from gacc.launcher.strategies.clipping import Clip
from gacc.launcher.strategies.cuda_graphs import Graphed
from gacc.launcher.strategies.runner import Runner
from gacc.launcher.strategies.schedule import checked_rate
from gacc.launcher.task import has_method, pads
from gacc.ops.average import MovingAverage
from gacc.ops.layout import TensorSpec


@dataclass
class Job:
    """Everything that one rank needs to train."""

    config: Config
    world: World
    root: Root
    tensors: Sequence[TensorSpec]
    """The whole model's trainable parameters, in backward order."""
    holders: Mapping[str, Sequence[int]]
    """In a pipeline, the stages that hold each parameter."""
    state: TrainState
    changes: WeightChanges
    runner: Runner
    clip: Clip
    rate: Callable[[int], float]
    steps: int
    flops_per_token: float | None
    summary: dict[str, str]
    is_resumed: bool = False
    """Whether the run folder has a checkpoint of the state that the job starts from."""


def build_job(
    config: Config,
    world: World,
    resumed: Manifest | None = None,
    blank: bool = False,
    base: Base | None = None,
    saved: Adapter | None = None,
) -> Job:
    """Builds the job with the task's first weights. `resumed` gives its progress, and what `batch.size=auto` came to.

    With `blank` a checkpoint is to give all the weights, so those on the meta device are not read or drawn, but zero.
    Under LoRA it gives only those that train, and the frozen ones are `base`, or else the task's. `saved` is the
    adapter of the checkpoint that is to be loaded.
    """
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    require_same(world, {key: value for key, value in flatten(to_dict(config)).items() if key != "launch.nproc"})
    optimizer, callbacks = make_optimizer(config), build_callbacks(config.callbacks)
    task = make_task(config)
    samples, held_out = training_samples(task, config), eval_samples(task)
    model, precision = describe_model(task, config.seed), choose_precision(config.precision, world.device)
    rows = saved.token_rows if saved else None
    if config.lora.rank is not None and not blank:
        rows = token_rows.choose(task, model, config.seed, base, saved, world)
    lora.adapt(task, model, config.lora, config.seed, rows)
    checks.check_ranks(config, world.size)
    local_sizes = world.gather(world.local_size)  # Also waits for every rank's model: making a group may time out.
    axes = sizes.mesh_axes(config, world.size, local_sizes[0])
    mesh = Mesh(world, axes, config.groups.compute_stream)

    # 1. Describe.
    whole = describe(config, mesh, task, model, DTYPES[precision], lambda: example_batch(task, samples, 1))
    dropout_lines = dropout.add_sites(whole, world.device.type)
    torch_optimizer.try_out(optimizer, whole.tensors, world.device)
    blank = blank and config.lora.rank is None
    first = FirstWeights(lambda *_: 0.0, model, 0) if blank else first_weights(task, model, config.seed)
    require_same(world, model_facts(model) | data_facts(samples, held_out) | {"precision": precision})
    checks.warn_of_idle_keys(config, precision)
    warn_of_idle("sharding.keep_whole", config.sharding.keep_whole, [name for name, _ in model.named_parameters()])
    parameters = sum(tensor.numel for tensor in whole.tensors)
    flops = task.flops_per_token(model) * lora.work(config.lora) if has_method(task, "flops_per_token") else None
    adapter = describe_adapter(config.lora, model, first, base, world)
    lines = summary(config.lora, model) | token_rows.summary(task, model)
    if adapter is not None:
        frozen.hold_in(model, DTYPES[precision])

    data, stage = mesh.group(*DATA), mesh.group("pipeline").rank
    progress = Progress() if resumed is None else replace(resumed.progress)
    size = sizes.batch_size(config.batch, config.accumulation, data.size)
    size = resumed.batch_size if resumed and config.batch.size == "auto" else size
    steps = sizes.total_steps(config.train, length := size_of(samples), size, progress)
    config = fit_schedule(config, steps, resumed)
    data_lines = place_samples(samples, resumed, steps, size)
    splitting = sizes.resolve_split(config.accumulation, size, bool(batch_norm.in_use(model)))
    accumulation = instantiate(splitting, "accumulation")
    schedule, sharding = instantiate(config.schedule, "schedule"), instantiate(config.sharding, "sharding")
    scaler = instantiate(config.scaler, "scaler", precision=precision)
    train = make_loader(config, task, samples, accumulation, size, data.rank, data.size)

    # 2. Lay out.
    batching = sizes.Batching.of(accumulation, size, data.size)
    pipeline = lay_out_pipeline(whole, batching)
    setup = pipeline.stages[stage]
    layout = lay_out_stage(sharding, setup)

    # 3. Allocate. Weights that the task built are set aside first, since the parameters move into the engine's memory.
    allocate.require_memory(setup, optimizer)
    allocate.share_statistics(whole)
    allocate.drop_other_stages(setup, pipeline, stage)
    if layout is None:
        meta.materialise(model, first)
    world.gather(None)  # Ranks get here at different speeds, and the collectives that follow have a short time-out.
    sources = () if layout is None else (ModelWeights(model, layout.all_buckets, mesh), first)
    engine, runner = allocate.engine_and_runner(setup, sharding, layout, pipeline)

    # 4. Fill. The moments start at 0, and take the memory that the sources give up.
    if sources:
        fill_engine(engine, model, *sources)
        world.gather(None)  # Ranks read at different speeds, and only this wait has no short time-out.
        engine.publish()
    if adapter is not None and base is not None:
        fill_frozen(model, base)
        world.gather(None)
    allocator.configure(on_cpu=world.device.type == "cpu")
    backend = allocate.choose_backend(config.ops, engine, optimizer, parameters, whole.root.dtype, world.device)
    shard = allocate_shard(whole, setup, engine, optimizer, backend)
    ema = None if config.ema.decay is None else MovingAverage(shard.pieces, config.ema.decay)

    if meta.defers(task) and has_method(task, "verify") and pipeline.split is None:
        with torch.no_grad(), evaluating(model):
            whole.root({}, task.verify)
        require_same(world, {"whether the task pads": pads(task)})

    train = replace(train, fill=engine.lockstep or whole.root.statistics is not None, pin=world.device.type == "cuda")
    evaluation = None if held_out is None else replace(train, samples=held_out, shuffle=False)
    state = TrainState(mesh, model, engine, shard, optimizer, scaler, progress, train, evaluation, to_dict(config))
    holders = pipeline.split.holders if pipeline.split else {}
    return Job(
        config=config,
        world=world,
        root=whole.root,
        tensors=whole.tensors,
        holders=holders,
        state=replace(state, lora=adapter, ema=ema, callbacks=callbacks),
        changes=WeightChanges(engine, model, mesh, holders, adapter.base if adapter else ()),
        runner=runner,
        clip=allocate.clipping(config.clip, engine, data.size, backend),
        rate=lambda step: checked_rate(schedule, config.optimizer.lr, step, steps),
        steps=steps,
        flops_per_token=flops,
        summary={
            **(task.describe() if has_method(task, "describe") else {}),
            **data_lines,
            "parameters": f"{parameters:,} trainable, in {len(whole.tensors)} tensors",
            **lines,
            "ranks": f"{world.size} on {world.device.type}, {precision}",
            "batch": sizes.describe_deal(batching, splitting) if train.by_length else str(batching),
            **batch_loss.describe(task, size, batching.micro_batches),
            **dropout_lines,
            "updates": f"{steps:,}" + (f" ({steps * size / length:.3g} epochs)" if length else ""),
            **describe_schedule(config),
            **({"CUDA graphs": "for each shape that repeats"} if isinstance(runner, Graphed) else {}),
            **engine.summary,
            **pipeline.summary,
            "optimizer": describe_optimizer(optimizer, backend),
            **describe_rules(optimizer, whole.tensors),
            **_watching(config),
        },
        is_resumed=resumed is not None,
    )


def _watching(config: Config) -> dict[str, str]:
    """The plan's lines on what follows the run."""
    settings, lines = config.eval, {}
    if config.ema.decay is not None:
        lines["average"] = f"of the weights, with decay {config.ema.decay:g}"
    if settings.patience or config.checkpoint.keep_best:
        patience = f"; the run ends after {settings.patience} evaluation(s) with no new one" * bool(settings.patience)
        lines["best"] = f"the {'lowest' if settings.mode == 'min' else 'highest'} {settings.metric}{patience}"
    return lines | ({"callbacks": ", ".join(config.callbacks)} if config.callbacks else {})
