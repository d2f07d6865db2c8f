"""`gacc export`: a run's weights, in one process."""

import argparse
import logging

from gacc.launcher.config.plugins import make_importable
from gacc.launcher.paths import expanded


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc export",
        description="Write a checkpoint's fp32 weights as model.safetensors, or in the task's own form if it has one.",
    )
    parser.add_argument("source", type=expanded, metavar="RUN_DIR", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", type=expanded, metavar="OUT_DIR")
    parser.add_argument("--plain", action="store_true", help="state_dict() under its own names, whatever the task")
    parser.add_argument("--config-dir", "-cd", type=expanded, help="where the task's module is")
    args = parser.parse_args(argv)

    from gacc.launcher.checkpoint.export import export

    logging.basicConfig(format="gacc: warning: %(message)s")
    if args.config_dir:
        make_importable(args.config_dir)
    used = export(args.source, args.out, args.plain)
    print(f"Exported {used} to {args.out}")
    return 0
