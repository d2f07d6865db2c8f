"""A checkpoint as files that other tools load."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from gacc.launcher import run_layout
from gacc.launcher.checkpoint import meaning, shelf
from gacc.launcher.checkpoint.state import EXTRA
from gacc.launcher.cluster.folder import with_dir
from gacc.launcher.cluster.world import World
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.saved import restore_modules
from gacc.launcher.errors import InputError
from gacc.launcher.making import make_task
from gacc.launcher.model.parameters import DTYPES


def export(source: Path, out: Path, plain: bool = False, dtype: str | None = None) -> Path:
    """Returns the checkpoint that was used. With `plain`, the task's own `export` is not."""
    reader = shelf.open_path(source, "", World(torch.device("cpu")))
    saved = reader.manifest
    names = [name for name in (*saved.tensors, *saved.aliases) if not name.endswith(EXTRA)]
    state = {name: _rounded(name, reader.whole(name), dtype) for name in names}
    task: Any = None
    if saved.exports and not plain:
        if run := run_layout.run_of(reader.folder):
            restore_modules(run)
        task = make_task(with_dir(from_dict(saved.config), run))
        meaning.require_same(task, reader)
    try:
        out.mkdir(parents=True, exist_ok=True)
        before = _weight_files(out)
        if task is not None:
            task.export(state, out)
        else:
            partial = out / "model.safetensors.partial"
            save_file(state, partial, {"format": "pt"})
            partial.replace(out / "model.safetensors")
        # safetensors makes files that only their owner can read, which a server under another user could not load.
        os.umask(umask := os.umask(0o077))
        for path, _ in _weight_files(out) - before:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                path.chmod(0o666 & ~umask)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write in {out}: {getattr(error, 'strerror', None) or error}.") from None
    return reader.folder


def _rounded(name: str, tensor: torch.Tensor, dtype: str | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    rounded = tensor.to(DTYPES[dtype])
    if tensor.itemsize > 1 and (lost := rounded.isinf() & tensor.isfinite()).any():
        raise InputError(
            f"--dtype {dtype} cannot hold {name}, which has the value {tensor[lost][0]:.3g}. Use a wider dtype."
        )
    return rounded


def _weight_files(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.lstat().st_mtime_ns) for path in folder.glob("*.safetensors")}
