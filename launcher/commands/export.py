"""`gacc export`: a run's weights, in one process."""

import argparse
import contextlib
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from gacc.launcher.cluster import machine
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.plugins import make_importable, restore_modules
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded
from gacc.launcher.io.streams import echo


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc export",
        description="Write a checkpoint's weights as safetensors, or in the task's own form if it has one.",
    )
    parser.add_argument("source", type=expanded, metavar="RUN_DIR", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", type=expanded, metavar="OUT_DIR")
    parser.add_argument("--plain", action="store_true", help="state_dict() under its own names, whatever the task")
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="round the fp32 weights to this")
    parser.add_argument("--shard-size", type=_size, metavar="SIZE", help="the most weights in one file (default: 5GB)")
    parser.add_argument("--config-dir", "-cd", type=expanded, help="where the task's module is")
    args = parser.parse_args(argv)

    if args.config_dir:
        make_importable(args.config_dir)
    _export(args.source, args.out, args.plain, args.dtype, args.shard_size)
    return 0


def _size(text: str) -> int:
    with contextlib.suppress(ValidationError, OverflowError):
        if (size := TypeAdapter(ByteSize).validate_python(text)) > 0 and text.lower().endswith("b"):
            return int(size)
    raise InputError(f"--shard-size cannot be {text!r}. Valid: a size with its unit, such as 2GB or 500MiB.")


def _export(source: Path, out: Path, plain: bool, dtype: str | None, shard_bytes: int | None) -> None:
    import torch

    from gacc.launcher.build.instantiate import make_task
    from gacc.launcher.checkpoint import directory, export
    from gacc.launcher.distributed.world import World

    machine.raise_file_limit()  # The reader keeps every part open.
    reader, task = directory.open_path(source, "", World(torch.device("cpu"))), None
    if reader.manifest.exports and not plain:
        if run := run_folder.run_of(reader.folder):
            restore_modules(run)
        task = make_task(from_dict(reader.manifest.config).in_folder(run))
    export.export(reader, out, task, dtype, shard_bytes)
    echo(f"Exported {reader.folder} to {out}")
