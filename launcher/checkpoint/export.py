"""A checkpoint as files that other tools load."""

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from gacc.launcher.checkpoint import signature
from gacc.launcher.checkpoint.lazy_state import SHARD_BYTES, LazyState, LazyTensor
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.tensors import EXTRA
from gacc.launcher.errors import InputError
from gacc.launcher.model.parameters import DTYPES

_CHUNK = 1 << 20
"""Elements that are rounded at once."""


def export(
    reader: Reader, out: Path, task: Any = None, dtype: str | None = None, shard_bytes: int | None = None
) -> None:
    """Writes the weights through the `export` of `task`, or with no task as safetensors under their own names."""
    is_users = task is not None and not task.export.__module__.startswith("gacc.")
    if is_users and shard_bytes is not None:
        raise InputError("--shard-size has no effect on the task's own export(). Leave it out, or add --plain.")
    names = [name for name in (*reader.manifest.tensors, *reader.manifest.aliases) if not name.endswith(EXTRA)]
    state = LazyState({name: _lazy(reader, name, dtype) for name in names}, shard_bytes or SHARD_BYTES)
    if task is not None:
        signature.require_same(task, reader)
    is_new = not os.path.exists(out)  # noqa: PTH110  (pathlib's raises for some paths.)
    try:
        out.mkdir(parents=True, exist_ok=True)
        before = _weight_files(out)
        if task is None:
            state.save(out)
        else:  # A user's own `export` may need a real dict.
            task.export(dict(state) if is_users else state, out)
        # safetensors makes files that only their owner can read, which a server under another user could not load.
        os.umask(umask := os.umask(0o077))
        for path, _ in _weight_files(out) - before:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                path.chmod(0o666 & ~umask)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write in {out}: {getattr(error, 'strerror', None) or error}.") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # Only if nothing was written.
                out.rmdir()


def _lazy(reader: Reader, name: str, dtype: str | None) -> LazyTensor:
    stored = reader.manifest.tensors[reader.stored_name(name)]
    like = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")
    if dtype is None or not like.is_floating_point() or like.dtype == DTYPES[dtype]:
        return LazyTensor(like, partial(reader.whole, name))
    return LazyTensor(like.to(DTYPES[dtype]), partial(_rounded, reader, name, like, dtype))


def _rounded(reader: Reader, name: str, like: torch.Tensor, dtype: str) -> torch.Tensor:
    """Reads a tensor in another dtype, a chunk at a time, so that it is never whole in both."""
    rounded = torch.empty(like.numel(), dtype=DTYPES[dtype], device="cpu")
    for start in range(0, len(rounded), _CHUNK):
        part = rounded[start : start + _CHUNK]
        reader.fill(name, start, exact := torch.zeros_like(part, dtype=like.dtype))
        part.copy_(exact)
        if exact.itemsize > 1 and (lost := part.isinf() & exact.isfinite()).any():
            raise InputError(
                f"--dtype {dtype} cannot hold {name}, which has the value {exact[lost][0]:.3g}. Use a wider dtype."
            )
    return rounded.view(like.shape)


def _weight_files(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.lstat().st_mtime_ns) for path in folder.glob("*.safetensors")}
