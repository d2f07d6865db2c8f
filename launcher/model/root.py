"""The module around a task's model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch, Task


class Root(nn.Module):
    """Its `forward` is the task's loss, so hooks here see all of it, whichever methods the loss calls."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        # Past Module.__setattr__: a task that is itself a module must not become a part of the model.
        object.__setattr__(self, "task", task)
        self.model = model
        self.stage: nn.Module | None = None
        """In a pipeline, the part of the model that this rank runs."""
        self.device = device
        self.dtype = dtype

    task: Task

    def autocast(self) -> torch.autocast:
        low = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if low else None, enabled=low)

    def place(self, batch: Batch) -> Batch:
        placed: Batch = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), batch)
        return placed

    def __call__(self, batch: Batch, method: str = "loss") -> Any:
        """Places the batch before any hook runs: FSDP2's would move it with a wait for each tensor."""
        return super().__call__(self.place(batch), method)

    def forward(self, batch: Batch, method: str = "loss") -> Any:
        with self.autocast():
            result = getattr(self.task, method)(self.model, batch)
        return as_loss(result) if method == "loss" else result


def as_loss(value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"The task's loss returned {found}. Return one tensor: the sum of the loss terms.")
    return value.float().sum()
