"""A checkpoint as files that other tools load."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.checkpoint import adapter, signature
from gacc.launcher.checkpoint import base as bases
from gacc.launcher.checkpoint.destination import Destination, Form
from gacc.launcher.checkpoint.lazy_state import SHARD_BYTES, LazyState, LazyTensor
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.rounding import RoundingLoss
from gacc.launcher.checkpoint.tensors import EXTRA
from gacc.launcher.errors import InputError
from gacc.launcher.model import frozen
from gacc.launcher.model.first_weights import WeightSource
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.task import has_method

log = logging.getLogger(__name__)

_CHUNK = 1 << 20
"""Elements that are rounded at once."""


def form_of(task: Any) -> Form:
    """What `export` writes for `task`."""
    if task is None:
        return "plain"
    return "model" if task.export.__module__.startswith("gacc.") else "own"


def export(
    reader: Reader,
    out: Destination,
    task: Any = None,
    dtype: str | None = None,
    shard_bytes: int | None = None,
    base: WeightSource | None = None,
) -> None:
    """Writes the weights through the `export` of `task`, or with no task as safetensors under their own names.

    The adapters of a LoRA checkpoint are merged into `base`.
    """
    is_users = form_of(task) == "own"
    if is_users and shard_bytes is not None:
        raise InputError("--shard-size has no effect on the task's own export(). Leave it out, or add --plain.")
    loss = RoundingLoss(dtype) if dtype in ("bf16", "fp16") else None
    if reader.manifest.lora is None:
        tensors = _tensors(reader, dtype)
    else:
        tensors = _in_dtype(adapter.merged(_tensors(reader, None, base), reader.manifest, loss), dtype)
    state = LazyState(tensors, shard_bytes or SHARD_BYTES)
    if task is not None:
        signature.require_same(task, reader)
    with out.writing() as folder:
        if task is None:
            state.save(folder)
        else:  # A user's own `export` may need a real dict.
            task.export(dict(state) if is_users else state, folder)
    if loss is not None and (message := loss.message()):
        log.warning(message)


def export_adapter(reader: Reader, out: Destination, task: Any, dtype: str | None, base: WeightSource) -> None:
    """Writes a folder that `peft` loads, through the `export_adapter` of `task` if that has one."""
    found = adapter.PeftAdapter.of(_tensors(reader, None, base), reader.manifest)
    found = replace(found, tensors=_in_dtype(found.tensors, dtype))
    with out.writing() as folder:
        if has_method(task, "export_adapter"):
            signature.require_same(task, reader)
            task.export_adapter(found, folder)
        else:
            found.save(folder)


def _tensors(reader: Reader, dtype: str | None, base: WeightSource | None = None) -> dict[str, LazyTensor]:
    """The checkpoint's `state_dict()`. Tied names share one `LazyTensor`."""
    manifest, found = reader.manifest, {}
    for name, stored in manifest.tensors.items():
        like = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")
        if base is not None and manifest.lora and name in manifest.lora.base:
            found[name] = LazyTensor(like.float(), partial(_frozen, reader, base, name, manifest.lora.base[name]))
        elif dtype is None or not like.is_floating_point() or like.dtype == DTYPES[dtype]:
            found[name] = LazyTensor(like, partial(reader.whole, name))
        else:
            found[name] = LazyTensor(like.to(DTYPES[dtype]), partial(_read_rounded, reader, name, like, dtype))
    return {name: found[reader.stored_name(name)] for name in (*found, *manifest.aliases) if not name.endswith(EXTRA)}


def _frozen(reader: Reader, base: WeightSource, name: str, digest: str) -> Tensor:
    values = torch.zeros(reader.manifest.tensors[name].shape, device="cpu")
    if frozen.digest(base, name, values.numel(), values.view(-1)) != digest:
        raise bases.changed(reader, [name])
    return values


def _in_dtype(tensors: Mapping[str, LazyTensor], dtype: str | None) -> dict[str, LazyTensor]:
    rounded = {
        id(x): LazyTensor(x.like.to(DTYPES[dtype]), partial(_load_rounded, x, name, dtype))
        for name, x in tensors.items()
        if dtype and x.like.is_floating_point()
    }
    return {name: rounded.get(id(x), x) for name, x in tensors.items()}


def _load_rounded(tensor: LazyTensor, name: str, dtype: str) -> Tensor:
    return _round(tensor.load(), name, dtype)


def _read_rounded(reader: Reader, name: str, like: Tensor, dtype: str) -> Tensor:
    """Reads a tensor in another dtype, a chunk at a time, so that it is never whole in both."""
    rounded = torch.empty(like.numel(), dtype=DTYPES[dtype], device="cpu")
    for start in range(0, len(rounded), _CHUNK):
        part = rounded[start : start + _CHUNK]
        reader.fill(name, start, exact := torch.zeros_like(part, dtype=like.dtype))
        part.copy_(_round(exact, name, dtype))
    return rounded.view(like.shape)


def _round(exact: Tensor, name: str, dtype: str) -> Tensor:
    rounded = exact.to(DTYPES[dtype])
    if exact.itemsize > 1 and (lost := rounded.isinf() & exact.isfinite()).any():
        raise InputError(
            f"--dtype {dtype} cannot hold {name}, which has the value {exact[lost][0]:.3g}. Use a wider dtype."
        )
    return rounded
