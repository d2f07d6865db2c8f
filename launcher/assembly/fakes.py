"""Fake tensors, which have a shape, a dtype and a device, and no memory.

Unlike meta tensors they follow autocast and pick the kernels of a real device, so a model runs on them as it would.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.ops.torch_private import FakeTensorMode, own_buffers, own_parameters, tree_map_only


def faking() -> contextlib.AbstractContextManager[object]:
    """A context in which every new tensor is fake. The other functions here must be called in it."""
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextlib.contextmanager
def without_error_logs() -> Iterator[None]:
    """Stops torch from logging a traceback for each op that fails on fake tensors. The error is still raised."""
    logger = logging.getLogger(FakeTensorMode.__module__)

    def reject(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(reject)
    try:
        yield
    finally:
        logger.removeFilter(reject)


def fake_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    fake = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def fake_batch(batch: Batch) -> Batch:
    faked: Batch = tree_map_only(Tensor, fake_like, batch)
    return faked


def fake_model(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Replaces every tensor of a model with a fake one, and keeps ties. `dtypes` has new dtypes for parameters."""
    new_dtypes: dict[Tensor, torch.dtype | None] = {
        parameter: dtypes.get(name) for name, parameter in model.named_parameters()
    }
    fakes: dict[Tensor, Tensor] = {}
    for module in model.modules():
        # Not by `setattr`, which reads the attribute first. An adapted layer's `weight` is then worked out whole.
        tables: list[Any] = [vars(module), own_buffers(module), own_parameters(module)]
        for table in tables:
            for name, tensor in list(table.items()):
                if not isinstance(tensor, Tensor):
                    continue
                if tensor not in fakes:
                    fakes[tensor] = fake_like(tensor, new_dtypes.get(tensor))
                table[name] = fakes[tensor]
