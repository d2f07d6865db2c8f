"""`gacc export`: a run's weights, in one process."""

import argparse
import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ByteSize, TypeAdapter, ValidationError

from gacc.launcher.cluster import machine
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.plugins import make_importable, restore_modules
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded
from gacc.launcher.io.streams import echo

if TYPE_CHECKING:
    from gacc.launcher.task import Task


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc export",
        description="Write a checkpoint's weights as safetensors, or in the task's own form if it has one.",
    )
    parser.add_argument("source", type=expanded, metavar="RUN_DIR", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", type=expanded, metavar="OUT_DIR")
    parser.add_argument("--plain", action="store_true", help="state_dict() under its own names, whatever the task")
    parser.add_argument("--adapter", action="store_true", help="a LoRA run's adapter for peft, not the merged model")
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="round the fp32 weights to this")
    parser.add_argument("--shard-size", type=_size, metavar="SIZE", help="the most weights in one file (default: 5GB)")
    parser.add_argument("--config-dir", "-cd", type=expanded, help="where the task's module is")
    args = parser.parse_args(argv)

    if args.config_dir:
        make_importable(args.config_dir)
    if args.adapter and args.shard_size:
        raise InputError("--shard-size has no effect with --adapter, which writes one file. Leave it out.")
    _export(args.source, args.out, args.plain, args.adapter, args.dtype, args.shard_size)
    return 0


def _size(text: str) -> int:
    with contextlib.suppress(ValidationError, OverflowError):
        if (size := TypeAdapter(ByteSize).validate_python(text)) > 0 and text.lower().endswith("b"):
            return int(size)
    raise InputError(f"--shard-size cannot be {text!r}. Valid: a size with its unit, such as 2GB or 500MiB.")


def _export(source: Path, out: Path, plain: bool, adapter: bool, dtype: str | None, shard_bytes: int | None) -> None:
    import torch

    from gacc.launcher.build.instantiate import make_task
    from gacc.launcher.build.lora import ExportedBase
    from gacc.launcher.checkpoint import directory, export
    from gacc.launcher.distributed.world import World

    machine.raise_file_limit()  # The reader keeps every part open.
    reader = directory.open_path(source, "", World(torch.device("cpu")))
    if adapter and reader.manifest.lora is None:
        raise InputError(f"--adapter: {reader.folder} was trained without LoRA, so it has none. Leave the flag out.")

    @functools.cache
    def task() -> "Task":
        if run := run_folder.run_of(reader.folder):
            restore_modules(run)
        return make_task(from_dict(reader.manifest.config).in_folder(run))

    writer = task() if reader.manifest.exports and not plain else None
    base = ExportedBase(reader, task, reader.manifest.config["seed"])
    if adapter:
        export.export_adapter(reader, out, writer, dtype, base)
    else:
        export.export(reader, out, writer, dtype, shard_bytes, base)
    echo(f"Exported {reader.folder} to {out}")
