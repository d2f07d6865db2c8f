"""Cutting a model into stages, and dropping those of other ranks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.jit import ScriptModule

from gacc.launcher.errors import InputError
from gacc.launcher.model.stage_abilities import StageHasMetrics
from gacc.launcher.task.abilities import HasMetrics, HasStages, supports
from gacc.launcher.task.inheritance import namespaces
from gacc.ops.layout import TensorSpec
from gacc.ops.torch_private import own_buffers, own_modules, own_parameters

log = logging.getLogger(__name__)

_IN_STAGES = ("loss", "encode", "metrics")
"""The methods of a task whose work its last stage does."""


@dataclass(frozen=True)
class Split:
    stages: Sequence[nn.Module]
    holders: Mapping[str, tuple[int, ...]]
    """For each parameter and buffer, the pipeline ranks that use it. One that none uses belongs to the first."""

    def tensors(self, tensors: Sequence[TensorSpec], pipeline_rank: int) -> list[TensorSpec]:
        """Those of `tensors` that one stage holds. One that another stage holds too counts as tied."""
        held = []
        for tensor in tensors:
            holders = self.holders[tensor.name]
            if pipeline_rank in holders:
                held.append(replace(tensor, tied=tensor.tied or len(holders) > 1))
        return held

    def elsewhere(self, pipeline_rank: int) -> set[str]:
        """The parameters and buffers that only other stages hold."""
        return {name for name, holders in self.holders.items() if pipeline_rank not in holders}


def _named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _overridden_below_stages(task: object) -> list[str]:
    """The methods of `_IN_STAGES` that the task, or a subclass of the class that has `stages`, defines."""
    overridden: list[str] = []
    for namespace in namespaces(task):
        if "stages" in namespace:
            return overridden
        overridden += [name for name in _IN_STAGES if callable(namespace.get(name))]
    return []  # `stages` comes from `__getattr__`, so nothing tells whose it is.


def _require_own_stages(task: object, count: int) -> None:
    """Refuses a task that overrides what the stages that it inherits compute by themselves."""
    overridden = _overridden_below_stages(task)
    if overridden:
        raise InputError(
            f"pipeline.stages={count} would not run the `{overridden[0]}` of {type(task).__name__}: the last stage "
            "takes its place, and `stages` is inherited. Give the class a `stages(model, count)` of its own "
            "(docs/pipeline.md), or use pipeline.stages=1 with sharding.stage=3. For a shipped task, write the loss "
            "as an objective (docs/objectives.md), which works in a pipeline."
        )


def split(task: object, model: nn.Module, count: int) -> Split:
    """The task's stages for its model, checked."""
    if not supports(task, HasStages):
        raise InputError(
            f"pipeline.stages={count}, but {type(task).__name__} cannot split its model. Give it a "
            "`stages(model, count)` method (docs/pipeline.md), or use pipeline.stages=1 with sharding.stage=3."
        )
    _require_own_stages(task, count)
    stages = list(task.stages(model, count))
    if len(stages) != count or not all(isinstance(stage_module, nn.Module) for stage_module in stages):
        raise InputError(
            f"pipeline.stages={count}, but the task's `stages` did not return {count} modules. "
            "Use no more stages than the model has layers."
        )
    holders = _holders(model, stages)
    if supports(task, HasMetrics) and not supports(stages[-1], StageHasMetrics):
        log.warning("The last pipeline stage has no `metrics(hidden, batch)`, so evaluation gives only the loss.")
    return Split(stages, holders)


def _holders(model: nn.Module, stages: Sequence[nn.Module]) -> dict[str, tuple[int, ...]]:
    users: dict[int, list[int]] = {id(tensor): [] for _, tensor in _named_tensors(model)}
    for pipeline_rank, stage_module in enumerate(stages):
        for name, tensor in _named_tensors(stage_module):
            if id(tensor) not in users:
                raise InputError(
                    f"{name} of pipeline stage {pipeline_rank} is not in the model. Use the model's own modules."
                )
            users[id(tensor)].append(pipeline_rank)
    holders = {}
    for name, tensor in _named_tensors(model):
        pipeline_ranks = users[id(tensor)]
        holders[name] = tuple(pipeline_ranks) if pipeline_ranks else (0,)
    return holders


def keep_only(model: nn.Module, parts: Split, pipeline_rank: int) -> None:
    """Takes the other stages out of `model`. What remains keeps its name, a tied weight its first one."""
    kept_tensors = {id(tensor) for name, tensor in _named_tensors(model) if pipeline_rank in parts.holders[name]}
    kept_modules = set(parts.stages[pipeline_rank].modules())
    if pipeline_rank == 0:  # The first stage also keeps what no stage uses.
        used = set(nn.ModuleList(parts.stages).modules())
        kept_modules |= set(model.modules()) - used

    def is_needed(module: nn.Module) -> bool:
        if any(id(tensor) in kept_tensors for _, tensor in _named_tensors(module)):
            return True
        return not kept_modules.isdisjoint(module.modules())

    for module in list(model.modules()):
        if isinstance(module, ScriptModule):  # Its tables cannot change, so it stays or goes as a whole.
            continue
        for table in (own_parameters(module), own_buffers(module)):
            for name, tensor in list(table.items()):
                if id(tensor) not in kept_tensors:
                    table[name] = None
        children = own_modules(module)
        for name, child in list(children.items()):
            if child is not None and not is_needed(child):
                children[name] = None
