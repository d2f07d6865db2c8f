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
_CHUNK, _MOST_CHUNKS, _MOST_TENSORS = 65536, 2240, (770, 448, 336, 252, 210)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else (value,)))
    return [x for x in flat if isinstance(x, Tensor)]


def size(*values: Any) -> int:
    """The bytes of the device tensors among `values`. A broadcast element, or a tensor given twice, counts once."""
    distinct = {id(x): x for x in tensors_in(values) if x.is_meta}.values()
    return sum(x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in distinct)


def mutated(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(kwargs)
    return tensors_in(given.get(each.name) for each in op._schema.arguments if each.is_write)


def _list_launches(name: str, lists: list[list[Tensor]]) -> int:
    """The launches of a foreach or fused op, each of which takes as many chunks and tensors as its arguments hold."""
    depth = sum(bool(each) and each[0].shape == lists[0][0].shape for each in lists)
    chunks = sum(-(-x.numel() // _CHUNK) for x in lists[0])
    launches = max(-(-chunks // _MOST_CHUNKS), -(-len(lists[0]) // _MOST_TENSORS[depth - 1]))
    return launches + 2 * (name == "_foreach_norm")  # It first clears its partial sums, and then adds them up.


def of(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> Work | None:
    """The cost of a call of an ATen op. None for a view or an allocation."""
    name = op.overloadpacket.__name__
    if op.is_view or name in _FREE or torch.Tag.inplace_view in op.tags:
        return None
    read = [*args, *(x for key, x in kwargs.items() if key != "out")]
    written = tensors_in([mutated(op, args, kwargs), result])
    if not any(x.numel() for x in written):
        return None
    if name == "copy_" and args[0] is args[1]:
        return None
    if name in _IGNORE_SELF or kwargs.get("beta") == 0:
        read = read[1:]
    elif name == "nll_loss_backward":
        read = read[2:]
    elif name.startswith("_fused_adam"):
        written = [*args[0], *args[2], *args[3]]  # It may unscale the gradients too, but only under a scaler.
    moved = size(*read) + size(*written)
    if name in _GATHERS:
        moved = size(*read[1:]) + 2 * size(*written)
    elif name in _SCATTERS:
        source = tensors_in(read)[-1]
        moved = size(*read[1:]) + source.numel() * args[0].itemsize * (2 if "add" in name else 1)
    flops = 0
    if (first := _PRODUCTS.get(name.removesuffix("_"))) is not None:
        flops = 2 * written[0].numel() * args[first].shape[-1]
    lists = [each for each in args if isinstance(each, list) and tensors_in(each)]
    return Work(flops, moved, _list_launches(name, lists) if name.startswith(("_foreach", "_fused_")) else 1)
