"""From a config to its plan: the first two phases of building, on a model with no memory, then a replayed update."""

import itertools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from gacc.launcher.assembly import dropout, lora, token_rows, torch_optimizer
from gacc.launcher.assembly.callbacks import build_callbacks
from gacc.launcher.assembly.describe import describe
from gacc.launcher.assembly.instantiate import instantiate, make_task_read_only, size_of, training_samples
from gacc.launcher.assembly.layout import PipelineLayout, lay_out_pipeline
from gacc.launcher.assembly.loaders import deals_by_length, place_samples
from gacc.launcher.assembly.optimizer import describe_rules, make_optimizer, state_bytes
from gacc.launcher.assembly.schedule import describe_schedule, fit_schedule
from gacc.launcher.assembly.sizes import Batching, batch_size, describe_deal, mesh_axes, resolve_split, total_steps
from gacc.launcher.checkpoint import directory
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config import checks, schema
from gacc.launcher.distributed.mesh import DATA
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout, lay_out_engine
from gacc.launcher.engine.spans import describe_keeping
from gacc.launcher.errors import InputError
from gacc.launcher.model import batch_norm, frozen
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.plan import duration, outline, trace, workload
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.host import HostModel
from gacc.launcher.plan.records import Plan, Stage
from gacc.launcher.plan.replay import Replay
from gacc.launcher.plan.traffic import DryMesh
from gacc.launcher.strategies import batch_loss
from gacc.launcher.task import has_batch_loss, has_method
from gacc.launcher.training import statistics
from gacc.ops.optimizers import Lamb, Optimizer

STAGES = range(4)


def predict(config: schema.Config, hardware: Hardware, read_data: bool = False, given: Set[str] = frozenset()) -> Plan:
    """Plans every sharding stage that goes with the config. `given` holds the keys on the command line."""
    checks.check_ranks(config, hardware.ranks, given)
    mesh = DryMesh(mesh_axes(config, hardware.ranks, hardware.per_node), hardware.device)
    optimizer, ranks = make_optimizer(config), mesh.size(*DATA)
    build_callbacks(config.callbacks)  # Only to refuse a faulty one before the job is queued.
    size = batch_size(config.batch, config.accumulation, ranks)
    splitting = resolve_split(config.accumulation, size, has_batch_norm=False)
    batching = Batching.of(accumulation := instantiate(splitting, "accumulation"), size, ranks)
    refused = {stage: why for stage in STAGES if (why := _refusal(config, stage))}

    task = make_task_read_only(config)
    by_length = deals_by_length(config, task, accumulation)
    start = directory.newest_manifest(config.run.dir, config.checkpoint.branch_from)
    read_data = read_data or (has_method(task, "is_quick_to_read") and task.is_quick_to_read())
    details: Any = task.describe_plan(read_data) if has_method(task, "describe_plan") else ({}, [])
    task_lines, task_notes = details
    steps = config.train.steps
    if read_data:  # First, as in training: it may decide the model's shapes.
        samples = training_samples(task, config)
        steps = total_steps(config.train, size_of(samples), size, start.progress if start else Progress())
        task_lines = task_lines | place_samples(samples, start, steps, size)
    if steps is not None:
        task_lines = task_lines | describe_schedule(fit_schedule(config, steps, start))
    rows = start.lora.token_rows if start and start.lora else None
    model, batch = outline.build(task, config, batching.largest_micro_batch, rows)
    if config.lora.rank and read_data and start is None and (rows := token_rows.at_most(task, model)):
        model, batch = outline.build(task, config, batching.largest_micro_batch, rows)
    if batch_norm.in_use(model):
        splitting = resolve_split(config.accumulation, size, has_batch_norm=True)
        batching = Batching.of(accumulation := instantiate(splitting, "accumulation"), size, ranks)
        model, batch = outline.build(task, config, batching.largest_micro_batch, rows)
    work = (
        workload.from_data(config, task, samples, accumulation, batching)
        if read_data
        else workload.from_outline(config, task, batching, batch)
    )
    batching, batch = work.batching, work.batch
    host = HostModel.of(hardware, config.checkpoint, task, model)
    estimate = duration.estimate(config, hardware, work, task, model, read_data)
    lora_lines, base = lora.summary(config.lora, model), frozen.parameters_of(model) if config.lora.rank else {}
    lora_lines |= token_rows.summary(task, model, is_decided=start is not None)
    if base:
        frozen.hold_in(model, DTYPES[hardware.precision])
    whole = describe(config, mesh, task, model, DTYPES[hardware.precision], lambda: outline.fake_batch(batch or {}))
    torch_optimizer.try_out(optimizer, whole.tensors, torch.device("cpu"))
    whole.root.device = torch.device("cpu")  # Where the fake tensors are.
    dropout_lines = dropout.add_sites(whole, hardware.device)
    trained = {tensor.name: tensor.dtype for tensor in whole.tensors}
    untrained = {name: x for name, x in (*model.named_parameters(), *model.named_buffers()) if name not in trained}
    saved = sum(
        untrained[name].nbytes for name in model.state_dict(keep_vars=True) if name in untrained and name not in base
    )

    with FakeTensorMode(allow_non_fake_inputs=True):
        outline.fake_model(model, trained)
        pipeline = lay_out_pipeline(whole, batching)
        with whole.root.autocast(), outline.fused_layers(config.ops, hardware.device):
            layouts = {
                stage: [lay_out_engine(setup, stage, host.defers, trial=batch is not None) for setup in pipeline.stages]
                for stage in STAGES
                if stage not in refused
            }
        traced = trace.record(whole, hardware.device, batching, batch, pipeline.split.stages if pipeline.split else ())
    untraced = traced if isinstance(traced, str) else None
    traces = list(map(trace.guess, pipeline.stages)) if isinstance(traced, str) else traced
    update = _Update(whole, mesh, pipeline, traces, untrained, batching, optimizer)

    parameters = sum(tensor.numel for tensor in whole.tensors)
    stages = {stage: update.predict(each) for stage, each in layouts.items()}
    fullest = max(state_bytes(optimizer, setup.tensors, config.ema) for setup in pipeline.stages)
    share = fullest // ranks + saved // hardware.ranks
    kept = describe_keeping(config.sharding.keep_gathered) if layouts[config.sharding.stage][0].shards else ""
    return Plan(
        hardware=hardware,
        batch=batching,
        parameters=parameters,
        checkpoint=state_bytes(optimizer, whole.tensors, config.ema) + saved,
        stage=config.sharding.stage,
        keep_gathered=config.sharding.keep_gathered,
        stages=stages,
        hosts={number: host.node(stage.memory, share) for number, stage in stages.items()},
        builds_whole=not host.defers,
        duration=estimate,
        refused=refused,
        counts_activations=untraced is None,
        lines={
            **task_lines,
            "parameters": f"{parameters:,} trainable, in {len(whole.tensors)} tensors",
            **lora_lines,
            "batch": describe_deal(batching, splitting) if by_length else str(batching),
            **batch_loss.describe(task, size, batching.micro_batches),
            **dropout_lines,
            "sharding": f"stage {config.sharding.stage}, in groups of {mesh.size('shard')}{kept}",
            **pipeline.summary,
            **describe_rules(optimizer, whole.tensors),
        },
        notes=[
            *task_notes,
            *_branch_notes(config, start),
            *_notes(pipeline.stages[0], layouts[config.sharding.stage][0], batching, untraced),
            *host.notes(share),
        ],
    )


def _branch_notes(config: schema.Config, start: Manifest | None) -> Iterator[str]:
    """Where a branch starts. A missing trunk is no error, since it may be a job that has yet to run."""
    if named := config.checkpoint.branch_from:
        if start is None:
            yield f"checkpoint.branch_from={named} holds no checkpoint yet. The run fails unless it finds one."
        else:
            step, steps = start.progress.step, config.train.steps
            left = "" if steps is None else f", so train.steps={steps} leaves {max(steps - step, 0):,} to make"
            yield f"The branch goes on after update {step:,}{left}."


def _refusal(config: schema.Config, stage: int) -> str | None:
    try:
        checks.check(config.override({"sharding.stage": stage}))
    except InputError as error:
        return str(error).partition(". ")[0]
    return None


@dataclass
class _Update:
    """The parts of an update that are the same at every sharding stage."""

    whole: Setup
    mesh: DryMesh
    pipeline: PipelineLayout
    traces: Sequence[trace.Trace]
    untrained: dict[str, torch.Tensor]
    batching: Batching
    optimizer: Optimizer

    def predict(self, layouts: Sequence[EngineLayout]) -> Stage:
        """Replays the update on each pipeline stage's layout, and adds what crosses between those."""
        mesh, split, count = self.mesh, self.pipeline.split, self.batching.micro_batches
        memories, wire = [], 0.0
        for index, (setup, layout, own) in enumerate(zip(self.pipeline.stages, layouts, self.traces, strict=True)):
            order = self.pipeline.schedule.order(index, len(layouts), count) if self.pipeline.schedule else []
            in_flight = max(itertools.accumulate(1 if kind == "forward" else -1 for kind, _ in order), default=1)
            untrained = {name: x for name, x in self.untrained.items() if not split or index in split.holders[name]}
            replay = Replay(setup, mesh, layout, own, self.optimizer, in_flight)
            memory, sent = replay.run(count, untrained)
            memories.append(memory)
            wire += sent * mesh.size(*DATA)

        squares = torch.empty(len(self.whole.tensors), dtype=torch.float64, device="meta")
        statistics.TermCount(mesh, [])  # Making one sends it.
        vector = statistics.pack(squares, [False] * len(squares), statistics.Requests(), [0] * len(layouts), [], None)
        mesh.group(*mesh.axes).all_reduce(vector)
        if isinstance(self.optimizer, Lamb):  # The norms of the weights and of their directions.
            replay.buckets.group.all_reduce(squares.repeat(2))
        wire += mesh.take_sent() * mesh.world.size

        itemsize = DTYPES[self.whole.config.accumulation.dtype].itemsize
        if split:  # Activations go one way and their gradients the other, and stages sum a shared weight's gradient.
            hidden = sum(own.output for own in self.traces) * self.batching.size / self.batching.largest_micro_batch
            tied = sum(tensor.numel * (len(split.holders[tensor.name]) - 1) for tensor in self.whole.tensors)
            wire += hidden * (count - 1) / count * has_batch_loss(self.whole.root.task)
            wire += 2 * (hidden + tied * itemsize * mesh.size(*DATA) // replay.buckets.group.size)
        fullest = max(range(len(memories)), key=lambda index: memories[index].total)
        buckets, shards = layouts[fullest].all_buckets, layouts[fullest].shards
        largest = max((bucket.numel for bucket in buckets), default=0) * itemsize
        blocks = len(shards.blocks) if shards else 0
        others = len(layouts[fullest].buckets) + (len(shards.outside) if shards else 0)
        return Stage(memories[fullest], round(wire), others, largest, blocks, fullest)


def _notes(setup: Setup, layout: EngineLayout, batching: Batching, untraced: str | None) -> Iterator[str]:
    config = setup.config
    if untraced:
        also = ", nor is their traffic between pipeline stages" if config.pipeline.stages > 1 else ""
        yield f"Activations are not counted{also}: {untraced}."
    if batching.size < batching.data_ranks:
        idle = batching.data_ranks - batching.size
        yield f"{idle:,} of {batching.data_ranks:,} data-parallel ranks get no samples. Raise batch.size."
    if layout.shards and (shortfall := layout.shards.shortfall(setup.blocks)):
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
