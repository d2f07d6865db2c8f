"""Checking what a task's `predict` or `encode` returns: a dict of tensors with one row a sample."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from gacc.launcher.errors import InputError


def as_columns(outputs: object, samples: int, method: str) -> dict[str, Tensor]:
    if not isinstance(outputs, Mapping):
        raise InputError(
            f"The task's {method} returned a {type(outputs).__name__}. Return a dict of tensors, with one row a sample."
        )
    for name, column in outputs.items():
        if not isinstance(column, Tensor):
            raise InputError(f"The task's {method} returned a {type(column).__name__} for {name}. Return a tensor.")
        if column.shape[:1] != (samples,):
            found = f"{len(column)} rows" if column.dim() else "one number"
            raise InputError(
                f"The task's {method} returned {found} for {name}, and the batch has {samples} samples. "
                "Return one row a sample."
            )
    return dict(outputs)


def widened_dtype(column: Tensor) -> torch.dtype:
    """The dtype in which `score` or `batch_loss` gets a column: fp32 in place of a low precision."""
    is_low_precision = column.is_floating_point() and column.itemsize < 4
    return torch.float32 if is_low_precision else column.dtype


def widened(column: Tensor) -> Tensor:
    return column.to(widened_dtype(column))


def require_alike(parts: Iterable[Mapping[str, Tensor]], method: str) -> None:
    """Refuses micro-batches whose columns cannot be joined."""
    first, *others = parts
    for columns in others:
        unshared = first.keys() ^ columns.keys()
        if unshared:
            raise InputError(f"The task's {method} returns {min(unshared)} for only some batches. Return it for all.")
        for name, column in columns.items():
            if column.shape[1:] != first[name].shape[1:]:
                raise InputError(
                    f"The task's {method} gives {name} rows of the shape {tuple(first[name].shape[1:])} in one batch "
                    f"and {tuple(column.shape[1:])} in another. Pad them to one size, or reduce each to a number."
                )
