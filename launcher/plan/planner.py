"""The figures of one job under any speed settings. Each build, workload, trace and replay is made once, and kept."""

from collections.abc import Hashable, Set
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from gacc.launcher.assembly import phases, summary
from gacc.launcher.assembly.instantiate import make_task_read_only
from gacc.launcher.assembly.loaders import deals_by_length
from gacc.launcher.assembly.optimizer import state_bytes
from gacc.launcher.config.savings import Circumstances
from gacc.launcher.config.schema import Config
from gacc.launcher.engine.layout import EngineLayout
from gacc.launcher.model import batch_norm
from gacc.launcher.plan import data, outline, workload
from gacc.launcher.plan.build import Build
from gacc.launcher.plan.events import Trace
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.records import Host, Stage
from gacc.launcher.plan.workload import Workload
from gacc.launcher.task import Batch
from gacc.launcher.task.abilities import HasStages, supports
from gacc.ops.torch_private import tree_leaves

MOST_STAGES = 8
"""The longest pipeline that is tried. Each of its stages is traced on its own."""


def _build_key(config: Config, hardware: Hardware) -> Hashable:
    """On one rank, a build leaves out the trial of what stage 3 may shard."""
    return config.lora.rank, config.lora.quantize, hardware.ranks > 1, *config.parallel.in_use


def _layout_key(config: Config, hardware: Hardware) -> Hashable:
    """What decides where the weights, the gradients and the optimizer's state lie."""
    mesh = hardware.ranks, config.pipeline.stages, config.group_size(hardware.ranks, hardware.per_node)
    return _build_key(config, hardware), mesh, config.sharding.stage, config.offload.optimizer


class Planner:
    """Its methods take the job's config with any speed settings or `lora` keys changed, on any number of ranks."""

    def __init__(self, config: Config, hardware: Hardware, read_data: bool) -> None:
        self.plugins = phases.make_plugins(config, make_task_read_only)
        self.task = self.plugins.task
        self.data = data.read(config, self.task, config.batch_size(config.data_ranks(hardware.ranks)), read_data)
        self._has_batch_norm = False
        self._batches: dict[tuple[int, int | None], Batch | None] = {}
        self._builds: dict[Hashable, Build] = {}
        self._workloads: dict[Hashable, Workload] = {}
        self._layouts: dict[Hashable, list[EngineLayout]] = {}
        self._traces: dict[Hashable, list[Trace] | str] = {}
        self._resident: dict[Hashable, int] = {}
        self._stages: dict[Hashable, Stage] = {}
        self.build(config, hardware)

    # The model and its micro-batches.

    def build(self, config: Config, hardware: Hardware) -> Build:
        key = _build_key(config, hardware)
        if key not in self._builds:
            samples = self._divide(config, hardware).batching.largest_micro_batch
            model = self._outline(config, samples)
            self._has_batch_norm = bool(batch_norm.in_use(model))  # Only the model shows this.
            batch = self.workload(config, hardware).batch
            self._builds[key] = Build(config, hardware, self.plugins, self.data, model, batch)
        return self._builds[key]

    def _outline(self, config: Config, samples: int) -> nn.Module:
        """Builds the model on the meta device, and keeps the batch of that many samples that comes with it."""
        model, batch = outline.without_adapters(self.task, config, samples)
        self._batches[samples, config.accumulation.micro_tokens] = batch
        return model

    def _outlined_batch(self, config: Config, samples: int) -> Batch | None:
        key = samples, config.accumulation.micro_tokens
        if key not in self._batches:
            self._outline(config, samples)
        return self._batches[key]

    def _divide(self, config: Config, hardware: Hardware) -> phases.Division:
        data_ranks = config.data_ranks(hardware.ranks)
        return phases.divide_batch(config, config.batch_size(data_ranks), data_ranks, self._has_batch_norm)

    def workload(self, config: Config, hardware: Hardware) -> Workload:
        """The fullest micro-batch, and how many an update has."""
        division = self._divide(config, hardware)
        key = division.batching, division.settings.model_dump_json()
        if key not in self._workloads:
            deals_by_length(config, self.task, division.accumulation)  # It refuses a `micro_tokens` that cannot apply.
            if self.data.samples is None:
                batches = partial(self._outlined_batch, config)
                work = workload.from_outline(config, self.task, division.batching, batches)
            else:
                work = workload.from_data(
                    config, self.task, self.data.samples, division.accumulation, division.batching
                )
            self._workloads[key] = work
        return self._workloads[key]

    def batch_lines(self, config: Config, hardware: Hardware) -> dict[str, str]:
        division = replace(self._divide(config, hardware), batching=self.workload(config, hardware).batching)
        return summary.of_batch(self.task, division, deals_by_length(config, self.task, division.accumulation))

    @property
    def why_split_matters(self) -> str | None:
        """Why other micro-batches would give another result. Dropout that is not keyed shows only after a trace."""
        return next(filter(None, (build.why_split_matters for build in self._builds.values())), None)

    def circumstances(self, config: Config, hardware: Hardware, pinned: Set[str]) -> Circumstances:
        """What decides which speed settings may change, and what they cost."""
        build = self.build(config, hardware)
        work = self.workload(config, hardware)
        job = Circumstances(hardware.ranks, hardware.per_node, hardware.device, pinned, bool(self.why_split_matters))
        if supports(self.task, HasStages):
            job = replace(job, most_stages=min(len(build.described.whole.blocks), MOST_STAGES))
        job = replace(job, largest_sizes=build.largest_sizes)
        if isinstance(build.flops_per_token, float) and build.flops_per_token > 0:
            job = replace(job, experts_per_active=6 * build.expert_parameters / build.flops_per_token)
        if sample_tokens := workload.sample_tokens(self.task, work):
            job = replace(job, sample_tokens=sample_tokens)
        return replace(job, fewest_tokens=max(job.fewest_tokens, work.longest))

    # Memory and traffic.

    def layouts(self, config: Config, hardware: Hardware) -> list[EngineLayout]:
        """The buckets of each pipeline stage."""
        key = _layout_key(config, hardware)
        if key not in self._layouts:
            batching = self._divide(config, hardware).batching
            self._layouts[key] = self.build(config, hardware).lay_out(config, hardware, batching)
        return self._layouts[key]

    def _trace_key(self, config: Config, hardware: Hardware) -> Hashable:
        work = self.workload(config, hardware)
        shapes = tuple(leaf.shape for leaf in tree_leaves(work.batch) if isinstance(leaf, Tensor))
        batch = shapes, work.batching.size, work.batching.largest_micro_batch
        keeping = config.activation_checkpointing, config.offload.activations, config.cuda_graphs
        return _build_key(config, hardware), config.pipeline.stages, keeping, batch

    def traces(self, config: Config, hardware: Hardware) -> list[Trace] | str:
        """One micro-batch's trace in each pipeline stage, or the reason why there is none."""
        key = self._trace_key(config, hardware)
        if key not in self._traces:
            self._traces[key] = self.build(config, hardware).trace(config, hardware, self.workload(config, hardware))
        return self._traces[key]

    def stage(self, config: Config, hardware: Hardware) -> Stage:
        """The figures of an update."""
        batching = self.workload(config, hardware).batching
        key = _layout_key(config, hardware), self._trace_key(config, hardware), batching, config.sharding.keep_gathered
        if key not in self._stages:
            traces = self.traces(config, hardware)
            layouts = self.layouts(config, hardware)
            build = self.build(config, hardware)
            counted = None if isinstance(traces, str) else traces
            self._stages[key] = build.replay(config, hardware, batching, layouts, counted)
        return self._stages[key]

    def resident_bytes(self, config: Config, hardware: Hardware) -> int:
        """A rank's weights, gradients and optimizer state. They need no trace, and the peak is never less."""
        key = _layout_key(config, hardware)
        if key not in self._resident:
            batching = self._divide(config, hardware).batching
            layouts = self.layouts(config, hardware)
            stage = self.build(config, hardware).replay(config, hardware, batching, layouts, None)
            self._resident[key] = stage.memory.resident
        return self._resident[key]

    def saved_bytes(self, config: Config, hardware: Hardware) -> int:
        """The most that a rank writes of a checkpoint."""
        build = self.build(config, hardware)
        stages = build.pipeline(config, hardware, self._divide(config, hardware).batching).stages
        fullest = max(state_bytes(self.plugins.optimizer, setup.tensors, config.ema) for setup in stages)
        return fullest * config.pipeline.stages // hardware.ranks + build.untrained_saved // hardware.ranks

    def host(self, config: Config, hardware: Hardware) -> Host:
        model = self.build(config, hardware).host
        return model.node(hardware, self.stage(config, hardware), self.saved_bytes(config, hardware))
