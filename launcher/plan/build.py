"""A model with fake tensors, built once, on which any number of layouts are laid out, traced and replayed."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from gacc.launcher.assembly import dropout, fakes, lora, parallel, phases, token_rows, trial
from gacc.launcher.assembly.coupling import why_split_matters
from gacc.launcher.assembly.instantiate import add_teacher
from gacc.launcher.assembly.layout import PipelineLayout, lay_out_pipeline
from gacc.launcher.assembly.optimizer import as_begun
from gacc.launcher.assembly.sizes import Batching, mesh_axes
from gacc.launcher.config import savings
from gacc.launcher.config.schema import Config
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout, lay_out_engine
from gacc.launcher.model import experts, frozen, frozen_teacher, meta
from gacc.launcher.plan import duration, outline, trace
from gacc.launcher.plan.data import Data
from gacc.launcher.plan.draws import Draws
from gacc.launcher.plan.events import Trace
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.host import HostModel
from gacc.launcher.plan.records import Stage
from gacc.launcher.plan.traffic import DryMesh
from gacc.launcher.plan.update import Update
from gacc.launcher.plan.workload import Workload
from gacc.launcher.task import Batch, Task
from gacc.launcher.task.abilities import traits
from gacc.ops.torch_private import accumulation_hooks


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Takes back what a trace gives to modules and parameters. Its forward hooks stay, and do nothing outside it."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    own_hooks = {parameter: set(accumulation_hooks(parameter)) for parameter in model.parameters()}
    try:
        yield
    finally:
        for module, values in attributes.items():
            vars(module).clear()
            vars(module).update(values)
        for parameter, own in own_hooks.items():
            hooks = accumulation_hooks(parameter)
            for key in hooks.keys() - own:
                del hooks[key]


def _add_adapters(config: Config, task: Task, model: nn.Module, data: Data) -> dict[str, str]:
    if data.resumed is not None:
        return lora.add_adapters(config, task, model, data.resumed.lora)
    choose = None if data.samples is None else partial(token_rows.at_most, task, model)
    return lora.add_adapters(config, task, model, None, choose, is_decided=False)


class Build:
    def __init__(
        self,
        config: Config,
        hardware: Hardware,
        plugins: phases.Plugins,
        data: Data,
        model: nn.Module,
        batch: Batch | None,
    ) -> None:
        """Takes the task's model on the meta device, and any batch that it can run."""
        with torch.device("meta"):
            add_teacher(plugins.task, model, is_blank=True)
        self.largest_sizes = parallel.checked_sizes(config, hardware.ranks, plugins.task, model)
        self.lora_lines = _add_adapters(config, plugins.task, model, data)
        self._pipelines: dict[tuple[int, int], PipelineLayout] = {}
        self._optimizer = plugins.optimizer
        self._has_batch = batch is not None
        self.host = HostModel.of(config.checkpoint, plugins.task, model)
        self.expert_parameters = sum(p.numel() for each in experts.find(model).values() for p in each.parameters())
        self.flops_per_token = duration.flops_per_token(plugins.task, model)
        self.teacher_flops = lora.teacher_flops(plugins.task, model)

        example = partial(fakes.fake_batch, batch or {})
        cpu = torch.device("cpu")  # Where the fake tensors will be.
        unsplit = {
            "pipeline.stages": 1,
            "sharding.stage": 3,
            "sharding.group_size": "auto",
            "groups.hierarchical": False,
        }
        mesh = DryMesh(mesh_axes(config.override(unsplit), hardware.ranks, hardware.per_node), hardware.device)
        self._mesh = mesh
        """The model's exchanges run on it, whatever the layout of its state."""
        described = phases.describe(config, mesh, plugins, model, hardware.precision, example, cpu, hardware.device)
        self.described = replace(described, whole=as_begun(described.whole, data.resumed))
        whole = self.described.whole
        resumed = data.resumed.lora if data.resumed else None
        self.lora_lines |= lora.hold_base(whole, lora.to_quantise(whole, resumed))

        trained = {tensor.name for tensor in whole.tensors}
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        self._untrained = {name: tensor for name, tensor in tensors.items() if name not in trained}
        base = frozen.parameters_of(model) if config.lora.rank else {}
        with frozen_teacher.left_out(model):
            saved = [name for name in model.state_dict(keep_vars=True) if name in self._untrained and name not in base]
        self.untrained_saved = sum(self._untrained[name].nbytes for name in saved)
        """The bytes of the frozen parameters and buffers that a checkpoint holds. It leaves out a LoRA run's base."""

        restricted = trial.restrict_sharding(whole, batch or {}).config.sharding
        self._restrictions = {
            "sharding.keep_whole": restricted.keep_whole,
            "sharding.embeddings": restricted.embeddings,
        }
        self.why_split_matters = savings.why_config_needs_its_split(config) or why_split_matters(whole.root)
        """Why other micro-batches would give another result, as far as the traces so far show."""
        self.parallel_lines = parallel.split(whole)
        self.described = replace(self.described, whole=parallel.placed(whole))
        self._faking = fakes.faking()
        with self._faking:
            fakes.fake_model(model, {tensor.name: tensor.dtype for tensor in whole.tensors})

    def _under(self, config: Config, hardware: Hardware, setups: Sequence[Setup]) -> list[Setup]:
        """The setups with that config and its mesh."""
        mesh = DryMesh(mesh_axes(config, hardware.ranks, hardware.per_node), hardware.device)
        return [replace(setup, config=config.override(self._restrictions), mesh=mesh) for setup in setups]

    def pipeline(self, config: Config, hardware: Hardware, batching: Batching) -> PipelineLayout:
        key = config.pipeline.stages, batching.micro_batches
        if key not in self._pipelines:
            with self._faking:
                self._pipelines[key] = lay_out_pipeline(replace(self.described.whole, config=config), batching)
        pipeline = self._pipelines[key]
        return replace(pipeline, stages=self._under(config, hardware, pipeline.stages))

    def lay_out(self, config: Config, hardware: Hardware, batching: Batching) -> list[EngineLayout]:
        """The buckets of each pipeline stage."""
        root = self.described.whole.root
        stages = self.pipeline(config, hardware, batching).stages
        on_meta = meta.defers(root.task)
        with self._faking, root.autocast(), outline.fused_layers(config.ops, hardware.device):
            return [lay_out_engine(setup, config.sharding.stage, on_meta, self._has_batch) for setup in stages]

    def trace(self, config: Config, hardware: Hardware, work: Workload) -> list[Trace] | str:
        """One micro-batch's trace in each pipeline stage, or the reason why there is none."""
        (setup,) = self._under(config, hardware, [self.described.whole])
        split = self.pipeline(config, hardware, work.batching).split
        dropout.add_sites(setup, hardware.device)  # New ones, since the keys that they cache count as activations.
        draws = Draws(setup.root.model)
        watching = contextlib.nullcontext() if traits(setup.root.task).loss_draws_nothing else draws
        with self._faking, _restoring(setup.root.model), watching:
            traces = trace.record(setup, self._mesh, work.batching, work.batch, split.stages if split else ())
        if self.why_split_matters is None:
            self.why_split_matters = why_split_matters(setup.root) or draws.reason
        return traces

    def replay(
        self,
        config: Config,
        hardware: Hardware,
        batching: Batching,
        layouts: Sequence[EngineLayout],
        traces: Sequence[Trace] | None,
    ) -> Stage:
        """An update's figures. Without `traces` it has no activations."""
        pipeline = self.pipeline(config, hardware, batching)
        mesh = pipeline.stages[0].mesh
        assert isinstance(mesh, DryMesh)
        if traces is None:
            traces = [trace.guess(setup) for setup in pipeline.stages]
        update = Update(self.described.whole, mesh, pipeline, traces, self._untrained, batching, self._optimizer)
        return update.predict(layouts)
