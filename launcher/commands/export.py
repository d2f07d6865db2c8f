"""`gacc export`: a run's weights, in one process."""

import argparse
import contextlib
import functools
import pkgutil
import shlex
from typing import TYPE_CHECKING, cast

from pydantic import ByteSize, TypeAdapter, ValidationError

from gacc import conf
from gacc.launcher.cluster import machine
from gacc.launcher.commands import chosen_weights
from gacc.launcher.config import saved
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.plugins import make_importable, restore_modules
from gacc.launcher.errors import InputError
from gacc.launcher.io import export_files, run_folder
from gacc.launcher.io.files import expanded
from gacc.launcher.io.progress import phase
from gacc.launcher.io.streams import echo

if TYPE_CHECKING:
    from gacc.launcher.checkpoint.destination import Destination
    from gacc.launcher.commands.export_push import Repository
    from gacc.launcher.task import Task
    from gacc.launcher.task.abilities import Exports


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc export",
        description="Write a checkpoint's weights as safetensors, or in the task's own form if it has one.",
    )
    chosen_weights.add_arguments(parser)
    parser.add_argument("out", type=expanded, metavar="OUT_DIR")
    parser.add_argument("--plain", action="store_true", help="state_dict() under its own names, whatever the task")
    parser.add_argument("--adapter", action="store_true", help="a LoRA run's adapter for peft, not the merged model")
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="round the fp32 weights to this")
    parser.add_argument("--shard-size", type=_size, metavar="SIZE", help="the most weights in one file (default: 5GB)")
    parser.add_argument("--push", metavar="NAME", help="upload the export to this repository on the Hugging Face hub")
    parser.add_argument("--public", action="store_true", help="with --push: a public repository, not a private one")
    parser.add_argument("--config-dir", "-cd", type=expanded, help="where the task's module is")
    args = parser.parse_args(argv)

    if args.config_dir:
        make_importable(args.config_dir)
    if args.adapter and args.shard_size:
        raise InputError("--shard-size has no effect with --adapter, which writes one file. Leave it out.")
    if args.public and args.push is None:
        raise InputError("--public has no effect without --push NAME. Add that, or leave it out.")

    repository = None
    if args.push is not None:
        from gacc.launcher.commands.export_push import Repository

        repository = Repository(args.push, args.public)
    machine.import_torch()
    out = _export(args, repository)
    if repository is not None:
        _push(out, repository, args)
    _show_next_steps(out, args, argv)
    return 0


def _size(text: str) -> int:
    with contextlib.suppress(ValidationError, OverflowError):
        size = TypeAdapter(ByteSize).validate_python(text)
        if size > 0 and text.lower().endswith("b"):
            return int(size)
    raise InputError(f"--shard-size cannot be {text!r}. Valid: a size with its unit, such as 2GB or 500MiB.")


@phase("Exporting")
def _export(args: argparse.Namespace, repository: "Repository | None") -> "Destination":
    from gacc.launcher.assembly.instantiate import make_task
    from gacc.launcher.assembly.lora import ExportedBase
    from gacc.launcher.checkpoint import export
    from gacc.launcher.checkpoint.destination import Destination
    from gacc.launcher.commands.export_adapter import require_loadable

    reader, description = chosen_weights.open_reader(args)
    if args.adapter and reader.manifest.lora is None:
        raise InputError(f"--adapter: {reader.folder} was trained without LoRA, so it has none. Leave the flag out.")
    run = run_folder.run_of(reader.folder)
    if repository is not None:
        repository.check(args.adapter, saved.value(reader.manifest.config, "model.pretrained"))

    @functools.cache  # Built only if it is needed: a plain export works without the task's module.
    def task() -> "Task":
        if run is not None:
            restore_modules(run)
        return make_task(from_dict(reader.manifest.config).in_folder(run))

    if args.adapter:
        require_loadable(reader, task)
    writer = cast("Exports", task()) if reader.manifest.exports and not args.plain else None
    base = ExportedBase(reader, task, reader.manifest.config["seed"])
    card = None
    if not args.plain:
        card = functools.partial(
            pkgutil.resolve_name(conf.MODEL_CARD), reader.manifest, run, ema=args.ema, dtype=args.dtype
        )
    if args.adapter:
        out = Destination(args.out, reader, "adapter", card)
        export.export_adapter(reader, out, writer, args.dtype, base)
    else:
        out = Destination(args.out, reader, export.form_of(writer), card)
        export.export(reader, out, writer, args.dtype, args.shard_size, base)
    echo(f"Exported {description} to {args.out}")
    return out


def _push(out: "Destination", repository: "Repository", args: argparse.Namespace) -> None:
    from gacc.launcher.checkpoint import published
    from gacc.launcher.commands.export_push import PushFailed

    files = published.files(out.files, out.spared)
    visibility = "public" if args.public else "private"
    echo(f"Uploading to the {visibility} repository {args.push}")
    try:
        repository.push(files, "Upload an export of gacc")
    except PushFailed as failure:
        raise InputError(
            f"{failure} The export in {args.out} is whole. To try again, repeat the command: "
            "weights that have arrived are not sent twice."
        ) from None
    echo(f"Uploaded to {repository.url}")


def _show_next_steps(out: "Destination", args: argparse.Namespace, argv: list[str]) -> None:
    if export_files.CARD in out.spared:
        echo(f"{args.out / export_files.CARD} is your own, so it stays. Remove it to get a new model card.")
    if args.push is None:
        echo(f"To upload it:\n  gacc export {shlex.join(argv)} --push NAME")
    if "generation_config.json" not in out.files:  # Only a causal model has one.
        return
    if args.adapter:
        echo("To serve it, export without --adapter, or see docs/serving.md for the adapters that servers take")
    else:
        echo(f"To serve it:\n  vllm serve {shlex.quote(str(args.out))}")
        echo("docs/serving.md also shows llama.cpp and Ollama.")
