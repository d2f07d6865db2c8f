"""`gacc export`: a run's weights, in one process."""

import argparse

from gacc.launcher.config.plugins import make_importable
from gacc.launcher.paths import expanded
from gacc.launcher.report.streams import say


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc export",
        description="Write a checkpoint's weights as model.safetensors, or in the task's own form if it has one.",
    )
    parser.add_argument("source", type=expanded, metavar="RUN_DIR", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", type=expanded, metavar="OUT_DIR")
    parser.add_argument("--plain", action="store_true", help="state_dict() under its own names, whatever the task")
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="round the fp32 weights to this")
    parser.add_argument("--config-dir", "-cd", type=expanded, help="where the task's module is")
    args = parser.parse_args(argv)

    from gacc.launcher.checkpoint.export import export

    if args.config_dir:
        make_importable(args.config_dir)
    used = export(args.source, args.out, args.plain, args.dtype)
    say(f"Exported {used} to {args.out}")
    return 0
