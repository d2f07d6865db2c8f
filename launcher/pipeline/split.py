"""Cutting a model into stages, and dropping those of other ranks."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from gacc.launcher.errors import InputError
from gacc.launcher.task import has_method
from gacc.ops.layout import TensorSpec

log = logging.getLogger(__name__)

_IN_STAGES = ("loss", "encode", "metrics")
"""The methods of a task whose work its last stage does."""


@dataclass(frozen=True)
class Split:
    stages: Sequence[nn.Module]
    holders: Mapping[str, tuple[int, ...]]
    """For each parameter and buffer, the stages that use it. One that none uses belongs to the first."""

    def tensors(self, tensors: Sequence[TensorSpec], stage: int) -> list[TensorSpec]:
        return [
            replace(tensor, tied=tensor.tied or len(self.holders[tensor.name]) > 1)
            for tensor in tensors
            if stage in self.holders[tensor.name]
        ]

    def elsewhere(self, stage: int) -> set[str]:
        return {name for name, stages in self.holders.items() if stage not in stages}


def _named(module: nn.Module) -> list[tuple[str, Tensor]]:
    return list(itertools.chain(module.named_parameters(), module.named_buffers()))


def _require_own_stages(task: Any, count: int) -> None:
    """Refuses a task that overrides what the stages that it inherits compute by themselves."""
    namespaces = [getattr(task, "__dict__", {}), *map(vars, type(task).__mro__)]
    below_stages = itertools.takewhile(lambda namespace: "stages" not in namespace, namespaces)
    overridden = [name for namespace in below_stages for name in _IN_STAGES if callable(namespace.get(name))]
    if overridden and any("stages" in namespace for namespace in namespaces):
        raise InputError(
            f"pipeline.stages={count} would not run the `{overridden[0]}` of {type(task).__name__}: the last stage "
            "takes its place, and `stages` is inherited. Give the class a `stages(model, count)` of its own "
            "(docs/pipeline.md), or use pipeline.stages=1 with sharding.stage=3."
        )


def split(task: Any, model: nn.Module, count: int) -> Split:
    if not has_method(task, "stages"):
        raise InputError(
            f"pipeline.stages={count}, but {type(task).__name__} cannot split its model. Give it a "
            "`stages(model, count)` method (docs/pipeline.md), or use pipeline.stages=1 with sharding.stage=3."
        )
    _require_own_stages(task, count)
    stages = list(task.stages(model, count))
    if len(stages) != count or not all(isinstance(stage, nn.Module) for stage in stages):
        raise InputError(
            f"pipeline.stages={count}, but the task's `stages` did not return {count} modules. "
            "Use no more stages than the model has layers."
        )
    users: dict[int, list[int]] = {id(tensor): [] for _, tensor in _named(model)}
    for index, stage in enumerate(stages):
        for name, tensor in _named(stage):
            if id(tensor) not in users:
                raise InputError(f"{name} of pipeline stage {index} is not in the model. Use the model's own modules.")
            users[id(tensor)].append(index)
    if has_method(task, "metrics") and not has_method(stages[-1], "metrics"):
        log.warning("The last pipeline stage has no `metrics(hidden, batch)`, so evaluation gives only the loss.")
    return Split(stages, {name: tuple(users[id(tensor)]) or (0,) for name, tensor in _named(model)})


def keep_only(model: nn.Module, parts: Split, stage: int) -> None:
    """Takes the other stages out of `model`. What remains keeps its name, a tied weight its first one."""
    own = {id(tensor) for name, tensor in _named(model) if stage in parts.holders[name]}
    used = {module for each in parts.stages for module in each.modules()}
    mine = set(parts.stages[stage].modules())

    def keeps(module: nn.Module) -> bool:
        return any(id(tensor) in own for _, tensor in _named(module)) or any(
            inner in mine or (stage == 0 and inner not in used) for inner in module.modules()
        )

    # TorchScript's tables cannot change, so such a module stays or goes as a whole.
    for module in [module for module in model.modules() if not isinstance(module, ScriptModule)]:
        for table in (module._parameters, module._buffers):
            table.update({name: None for name, tensor in table.items() if id(tensor) not in own})
        module._modules.update(
            {name: None for name, child in module._modules.items() if child is not None and not keeps(child)}
        )
