"""The module around a task's model."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gacc.launcher.errors import InputError
from gacc.launcher.model.batch_norm import SharedStatistics
from gacc.launcher.model.dropout import Keys, Seeds, Sites, keyed
from gacc.launcher.task import Batch, Task
from gacc.ops import host_copies

Method = str | Callable[[nn.Module], Any]
"""The name of a task's or a stage's method, or a function of the model alone."""

_ROW_FIELDS = ("kind", "attempt", "step", "eval_loss")


class Root(nn.Module):
    """The module whose `forward` is the task's loss, so that hooks on it see whichever methods the loss calls."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        # Past Module.__setattr__: a task that is itself a module must not become a part of the model.
        object.__setattr__(self, "task", task)
        self.model = model
        self.stage: nn.Module | None = None
        """In a pipeline, the part of the model that this rank runs."""
        self.sites: Sites | None = None
        """The model's dropout sites, if they are keyed."""
        self.statistics: SharedStatistics | None = None
        """Those of the model's BatchNorm layers, if it has any and there are several data-parallel ranks."""
        self.device = device
        self.dtype = dtype

    task: Task

    def autocast(self) -> torch.autocast:
        low = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if low else None, enabled=low)

    def place(self, batch: Batch) -> Batch:
        placed: Batch = tree_map_only(Tensor, lambda tensor: host_copies.send(tensor, self.device), batch)
        return placed

    def note_filler(self, is_filler: bool) -> None:
        """Says whether the forward or backward that comes next is a filler's, whose sample counts for nothing."""
        if self.statistics is not None:
            self.statistics.is_filler = is_filler

    def batch_loss(self, columns: dict[str, Tensor]) -> Tensor:
        """The task's loss from the rows of a whole update. It runs outside autocast."""
        task: Any = self.task
        return as_loss(task.batch_loss(columns), "batch_loss")

    def __call__(self, batch: Batch, method: Method = "loss", hidden: Tensor | None = None, seeds: Seeds = ()) -> Any:
        """Places the batch before any hook runs. In a pipeline, `hidden` comes from the stage before.

        The samples' `seeds` key the dropout. With none, it is torch's.
        """
        keys = keyed(self.sites, self.task, batch, seeds)
        return super().__call__(self.place(batch), method, hidden, keys)

    def forward(
        self,
        batch: Batch,
        method: Method = "loss",
        hidden: Tensor | None = None,
        keys: Keys | None = None,
    ) -> Any:
        task: Any = self.task
        with self.autocast(), keys or contextlib.nullcontext():
            if callable(method):
                return method(self.model)
            if self.stage is not None:
                return (self.stage if method == "loss" else getattr(self.stage, method))(hidden, batch)
            result = getattr(task, method)(self.model, batch)
        return as_loss(result) if method == "loss" else as_metrics(result) if method == "metrics" else result


def as_loss(value: object, method: str = "loss") -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"The task's {method} returned {found}. Return one tensor: the sum of the loss terms.")
    return value.float().sum()


def as_metrics(value: object) -> dict[str, Tensor]:
    if not isinstance(value, Mapping):
        raise InputError(f"The task's metrics returned {type(value).__name__}. Return a dict of sums, by name.")
    for name, each in value.items():
        if not isinstance(name, str) or name in _ROW_FIELDS:
            raise InputError(f"A metric cannot be named {name!r}. Valid: any text but {', '.join(_ROW_FIELDS)}.")
        if math.prod(shape := tuple(getattr(each, "shape", ()))) != 1 or not hasattr(each, "__float__"):
            found = f"of shape {shape}" if shape else f"a {type(each).__name__}"
            raise InputError(f"The task's metric {name} is {found}. Return one number: its sum over the batch.")
    return {name: torch.as_tensor(each, dtype=torch.float64).reshape(()) for name, each in value.items()}
