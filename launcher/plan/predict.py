"""From a config to its plan: the phases of building that need no memory, then a traced and replayed update."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.assembly import fakes, lora, phases, summary, token_rows, trial
from gacc.launcher.assembly.instantiate import make_task_read_only
from gacc.launcher.assembly.layout import PipelineLayout, lay_out_pipeline
from gacc.launcher.assembly.loaders import deals_by_length
from gacc.launcher.assembly.optimizer import describe_rules, state_bytes
from gacc.launcher.assembly.samples import training_samples
from gacc.launcher.assembly.schedule import describe_schedule, fit_schedule
from gacc.launcher.assembly.sizes import mesh_axes
from gacc.launcher.checkpoint import directory
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.config import checks
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.mesh import DATA
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout, lay_out_engine
from gacc.launcher.engine.spans import describe_keeping
from gacc.launcher.errors import InputError
from gacc.launcher.model import batch_norm, frozen, meta
from gacc.launcher.plan import duration, notes, outline, trace, workload
from gacc.launcher.plan.events import Trace
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.host import HostModel
from gacc.launcher.plan.records import Duration, Plan
from gacc.launcher.plan.traffic import DryMesh
from gacc.launcher.plan.update import Update
from gacc.launcher.task import Batch, Task
from gacc.launcher.task.abilities import DescribesPlan, ReadsQuickly, supports
from gacc.ops.optimizers import Optimizer

ZERO_STAGES = range(4)


def predict(config: Config, hardware: Hardware, read_data: bool = False, given: Set[str] = frozenset()) -> Plan:
    """Plans every ZeRO stage that goes with the config. `given` holds the keys on the command line."""
    checks.check_ranks(config, hardware.ranks, given)
    mesh = DryMesh(mesh_axes(config, hardware.ranks, hardware.per_node), hardware.device)
    plugins = phases.make_plugins(config, make_task_read_only)
    data = _read_data(config, plugins.task, mesh, read_data)
    outlined = _outline(config, plugins.task, mesh, data)
    model = _describe(config, hardware, mesh, plugins, data, outlined)
    traced = _lay_out_and_trace(config, hardware, model, outlined.work)
    return _assemble(config, hardware, mesh, plugins.optimizer, data, outlined, model, traced)


@dataclass(frozen=True)
class _Data:
    samples: Any
    """None if the data is not read."""
    batch_size: int
    resumed: Manifest | None
    """The checkpoint that the run would go on from."""
    lines: dict[str, str]
    notes: list[str]


def _read_data(config: Config, task: Task, mesh: DryMesh, is_asked: bool) -> _Data:
    """Reads the data if that is asked for or quick. As in training it comes first, since it may decide the shapes."""
    size = config.batch_size(mesh.size(*DATA))
    resumed = directory.newest_manifest(config.run.dir, config.checkpoint.branch_from)
    reads = is_asked or (supports(task, ReadsQuickly) and task.is_quick_to_read())
    task_lines, task_notes = task.describe_plan(reads) if supports(task, DescribesPlan) else ({}, [])
    lines = dict(task_lines)
    samples = None
    if reads:
        samples = training_samples(task, config)
        length = phases.measure_run(config, samples, size, resumed)
        lines |= length.data_lines | describe_schedule(length.config)
    elif config.train.steps is not None:
        lines |= describe_schedule(fit_schedule(config, config.train.steps, resumed))
    return _Data(samples, size, resumed, lines, list(task_notes))


@dataclass(frozen=True)
class _Outlined:
    model: nn.Module
    work: workload.Workload
    lora_lines: dict[str, str]
    batch_lines: dict[str, str]


def _outline(config: Config, task: Task, mesh: DryMesh, data: _Data) -> _Outlined:
    """Builds the model on the meta device, and finds the fullest micro-batch."""
    division = phases.divide_batch(config, data.batch_size, mesh.size(*DATA), has_batch_norm=False)
    is_dealt = deals_by_length(config, task, division.accumulation)
    model, batch = outline.without_adapters(task, config, division.batching.largest_micro_batch)
    if batch_norm.in_use(model):  # Only the model shows this, and it changes the size of the outline's batch.
        division = phases.divide_batch(config, data.batch_size, mesh.size(*DATA), has_batch_norm=True)
        model, batch = outline.without_adapters(task, config, division.batching.largest_micro_batch)
    lora_lines = _add_adapters(config, task, model, data)
    if data.samples is None:
        work = workload.from_outline(config, task, division.batching, batch)
    else:
        work = workload.from_data(config, task, data.samples, division.accumulation, division.batching)
    batch_lines = summary.of_batch(task, replace(division, batching=work.batching), is_dealt)
    return _Outlined(model, work, lora_lines, batch_lines)


def _add_adapters(config: Config, task: Task, model: nn.Module, data: _Data) -> dict[str, str]:
    if data.resumed is not None:
        adapter = data.resumed.lora
        return lora.add_adapters(config, task, model, adapter.token_rows if adapter else None)
    choose = None if data.samples is None else partial(token_rows.at_most, task, model)
    return lora.add_adapters(config, task, model, None, choose, is_decided=False)


@dataclass(frozen=True)
class _Model:
    described: phases.Described
    host: HostModel
    duration: Duration | str
    untrained: dict[str, Tensor]
    """The frozen parameters and the buffers."""
    untrained_saved: int
    """The bytes of those that a checkpoint holds. It leaves out the base of a LoRA run."""


def _describe(
    config: Config, hardware: Hardware, mesh: DryMesh, plugins: phases.Plugins, data: _Data, outlined: _Outlined
) -> _Model:
    model = outlined.model
    host = HostModel.of(hardware, config.checkpoint, plugins.task, model)
    estimate = duration.estimate(config, hardware, outlined.work, plugins.task, model, data.samples)
    example = partial(fakes.fake_batch, outlined.work.batch or {})
    cpu = torch.device("cpu")  # Where the fake tensors will be.
    described = phases.describe(config, mesh, plugins, model, hardware.precision, example, cpu, hardware.device)
    resumed = data.resumed.lora if data.resumed else None
    outlined.lora_lines.update(lora.hold_base(described.whole, lora.to_quantise(described.whole, resumed)))

    trained = {tensor.name for tensor in described.whole.tensors}
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    untrained = {name: tensor for name, tensor in tensors.items() if name not in trained}
    base = frozen.parameters_of(model) if config.lora.rank else {}
    saved = [name for name in model.state_dict(keep_vars=True) if name in untrained and name not in base]
    return _Model(described, host, estimate, untrained, sum(untrained[name].nbytes for name in saved))


@dataclass(frozen=True)
class _Traced:
    pipeline: PipelineLayout
    layouts: dict[int, list[EngineLayout]]
    """By ZeRO stage, the layout of each pipeline stage."""
    refused: dict[int, str]
    """Why the other ZeRO stages do not go with the config."""
    traces: list[Trace]
    why_guessed: str | None
    """Why the traces have no activations, if they have none."""


def _lay_out_and_trace(config: Config, hardware: Hardware, model: _Model, work: workload.Workload) -> _Traced:
    """Makes the model's tensors fake, lays them out for each ZeRO stage, and runs one micro-batch."""
    refused = _refusals(config)
    whole = model.described.whole
    if 3 not in refused:
        whole = trial.restrict_sharding(whole, work.batch or {})
    with fakes.faking():
        fakes.fake_model(whole.root.model, {tensor.name: tensor.dtype for tensor in whole.tensors})
        pipeline = lay_out_pipeline(whole, work.batching)
        layouts = {}
        with whole.root.autocast(), outline.fused_layers(config.ops, hardware.device):
            for zero_stage in ZERO_STAGES:
                if zero_stage not in refused:
                    layouts[zero_stage] = [_lay_out(setup, zero_stage, work.batch) for setup in pipeline.stages]
        stage_modules = pipeline.split.stages if pipeline.split else ()
        recorded = trace.record(whole, hardware.device, work.batching, work.batch, stage_modules)
    if isinstance(recorded, str):
        return _Traced(pipeline, layouts, refused, [trace.guess(setup) for setup in pipeline.stages], recorded)
    return _Traced(pipeline, layouts, refused, recorded, None)


def _lay_out(setup: Setup, zero_stage: int, batch: Batch | None) -> EngineLayout:
    return lay_out_engine(setup, zero_stage, meta.defers(setup.root.task), trial=batch is not None)


def _refusals(config: Config) -> dict[int, str]:
    refused = {}
    for zero_stage in ZERO_STAGES:
        try:
            checks.check(config.override({"sharding.stage": zero_stage}))
        except InputError as error:
            refused[zero_stage] = str(error).partition(". ")[0]
    return refused


def _assemble(
    config: Config,
    hardware: Hardware,
    mesh: DryMesh,
    optimizer: Optimizer,
    data: _Data,
    outlined: _Outlined,
    model: _Model,
    traced: _Traced,
) -> Plan:
    """Replays the update at each ZeRO stage."""
    whole = model.described.whole
    batching = outlined.work.batching
    update = Update(whole, mesh, traced.pipeline, traced.traces, model.untrained, batching, optimizer)
    stages = {zero_stage: update.predict(layouts) for zero_stage, layouts in traced.layouts.items()}

    fullest_state = max(state_bytes(optimizer, setup.tensors, config.ema) for setup in traced.pipeline.stages)
    saved_by_a_rank = fullest_state // mesh.size(*DATA) + model.untrained_saved // hardware.ranks
    layout = traced.layouts[config.sharding.stage][0]
    kept = describe_keeping(config.sharding.keep_gathered) if layout.shards else ""
    return Plan(
        hardware=hardware,
        batch=batching,
        parameters=model.described.parameters,
        checkpoint=state_bytes(optimizer, whole.tensors, config.ema) + model.untrained_saved,
        zero_stage=config.sharding.stage,
        keep_gathered=config.sharding.keep_gathered,
        stages=stages,
        hosts={zero_stage: model.host.node(stage.memory, saved_by_a_rank) for zero_stage, stage in stages.items()},
        builds_whole=not model.host.defers,
        duration=model.duration,
        refused=traced.refused,
        counts_activations=traced.why_guessed is None,
        lines={
            **data.lines,
            **summary.of_parameters(model.described),
            **outlined.lora_lines,
            **outlined.batch_lines,
            **model.described.dropout_lines,
            "sharding": f"stage {config.sharding.stage}, in groups of {mesh.size('shard')}{kept}",
            **traced.pipeline.summary,
            **describe_rules(optimizer, whole.tensors),
        },
        notes=[
            *data.notes,
            *notes.on_branch(config, data.resumed),
            *notes.on_figures(traced.pipeline.stages[0], layout, batching, traced.why_guessed),
            *model.host.notes(saved_by_a_rank),
        ],
    )
