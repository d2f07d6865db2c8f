"""A checkpoint as files that other tools load."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from gacc.launcher.checkpoint import shelf
from gacc.launcher.checkpoint.state import EXTRA
from gacc.launcher.cluster.folder import with_dir
from gacc.launcher.cluster.world import World
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.saved import restore_modules
from gacc.launcher.errors import InputError
from gacc.launcher.making import make_task


def export(source: Path, out: Path, plain: bool = False) -> Path:
    """Returns the checkpoint that was used. With `plain`, the task's own `export` is not."""
    reader = shelf.open_path(source, "", World(torch.device("cpu")))
    saved = reader.manifest
    state = {name: reader.whole(name) for name in (*saved.tensors, *saved.aliases) if not name.endswith(EXTRA)}
    task: Any = None
    if saved.exports and not plain:
        run = reader.folder.parent.parent
        restore_modules(run)
        task = make_task(with_dir(from_dict(saved.config), run))
    try:
        out.mkdir(parents=True, exist_ok=True)
        if task is not None:
            task.export(state, out)
        else:
            partial = out / "model.safetensors.partial"
            save_file(state, partial, {"format": "pt"})
            partial.replace(out / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write in {out}: {getattr(error, 'strerror', None) or error}.") from None
    return reader.folder
