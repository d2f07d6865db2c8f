"""What one torch op costs a GPU. It reads each input once and writes each output once, with no cache between ops."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from benchmarks.work.ledger import Work

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "resize_"}
_IGNORE_SELF = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
"""Ops that read no element of their first argument."""
_GATHERS = {"embedding", "index_select", "gather", "index", "nll_loss_forward"}
_SCATTERS = {"index_add_", "index_copy_", "scatter_", "scatter_add_", "index_put_"}
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "_addmm_activation": 1}
"""Matrix products, with the place of the left factor among their arguments."""

# From ATen's MultiTensorApply.cuh, for CUDA 13.
_CHUNK = 65536
_MOST_CHUNKS = 2240
_MOST_TENSORS = (770, 448, 336, 252, 210)
"""In one launch, by the number of lists that the op goes through together."""


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and in those that are lists or tuples."""
    flat = []
    for value in values:
        if isinstance(value, list | tuple):
            flat.extend(value)
        else:
            flat.append(value)
    return [x for x in flat if isinstance(x, Tensor)]


def _distinct_bytes(tensor: Tensor) -> int:
    lengths = [length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride != 0]
    return tensor.itemsize * math.prod(lengths)


def size(*values: Any) -> int:
    """The bytes of the device tensors among `values`. A broadcast element, or a tensor given twice, counts once."""
    distinct = {id(x): x for x in tensors_in(values) if x.is_meta}
    return sum(map(_distinct_bytes, distinct.values()))


def mutated(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments that the op writes to."""
    parameters = op._schema.arguments
    names = [each.name for each in parameters]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return tensors_in(given.get(each.name) for each in parameters if each.is_write)


def _launches(name: str, args: tuple[Any, ...]) -> int:
    """A foreach or fused op needs several launches when its lists hold more chunks or tensors than one can take."""
    if not name.startswith(("_foreach", "_fused_")):
        return 1
    lists = [each for each in args if isinstance(each, list) and tensors_in(each)]
    first = lists[0]
    depth = sum(each[0].shape == first[0].shape for each in lists)
    chunks = sum(math.ceil(x.numel() / _CHUNK) for x in first)
    launches = max(math.ceil(chunks / _MOST_CHUNKS), math.ceil(len(first) / _MOST_TENSORS[depth - 1]))
    if name == "_foreach_norm":
        launches += 2  # It first clears its partial sums, and then adds them up.
    return launches


def _bytes_moved(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], written: list[Tensor]) -> int:
    read = [*args, *(x for key, x in kwargs.items() if key != "out")]
    if name in _IGNORE_SELF or kwargs.get("beta") == 0:
        return size(*read[1:]) + size(*written)
    if name == "nll_loss_backward":
        return size(*read[2:]) + size(*written)
    if name.startswith("_fused_adam"):
        parameters, _, first_moments, second_moments = args[:4]  # It writes the gradients only under a scaler.
        return size(*read) + size(parameters, first_moments, second_moments)
    if name in _GATHERS:  # It reads only as much of its source as it writes.
        return size(*read[1:]) + 2 * size(*written)
    if name in _SCATTERS:  # It touches only as much of its target as its source has.
        source = tensors_in(read)[-1]
        passes = 2 if "add" in name else 1
        return size(*read[1:]) + passes * source.numel() * args[0].itemsize
    return size(*read) + size(*written)


def _flops(name: str, args: tuple[Any, ...], written: list[Tensor]) -> int:
    """Only matrix products count."""
    if name == "_grouped_mm":  # Each element of the left factor meets one row of a right factor.
        return 2 * args[0].numel() * args[1].shape[-1]
    left_factor = _PRODUCTS.get(name.removesuffix("_"))
    if left_factor is None:
        return 0
    return 2 * written[0].numel() * args[left_factor].shape[-1]


def of(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> Work | None:
    """The cost of a call of an ATen op. None for a view or an allocation."""
    name = op.overloadpacket.__name__
    if op.is_view or name in _FREE or torch.Tag.inplace_view in op.tags:
        return None
    written = tensors_in([mutated(op, args, kwargs), result])
    if not any(x.numel() for x in written):
        return None
    if name == "copy_" and args[0] is args[1]:
        return None
    return Work(_flops(name, args, written), _bytes_moved(name, args, kwargs, written), _launches(name, args))
