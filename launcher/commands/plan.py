"""`gacc plan`: predict a job's memory, traffic and duration without starting it."""

import contextlib
import json
import sys

from gacc.launcher.commands import flags
from gacc.launcher.config.overrides import key_of
from gacc.launcher.io.streams import echo
from gacc.launcher.plan import hardware, render
from gacc.launcher.report.gpus import GPUS

_DESCRIPTION = """Predict memory, traffic and duration. It needs no GPU, and never allocates the model.

  gacc plan +recipe=gpt launch.nproc=4
  gacc plan +recipe=gpt model=gpt2_xl data.seq_len=1024 batch.size=512 slurm.nodes=8 slurm.gpus_per_node=8 --gpu h100
  gacc plan +recipe=bert --json"""


def main(argv: list[str]) -> int:
    parser = flags.ConfigParser("plan", _DESCRIPTION)
    add_gpu_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")
    parser.add_argument("--read-data", action="store_true", help="load the data, and take a real micro-batch's shapes")
    args, composer = parser.read(argv)
    config = flags.one_config(composer, args, "plan")
    with contextlib.redirect_stdout(sys.stderr):  # The task's code may print.
        import torch

        from gacc.launcher.plan.predict import predict

        assumed = hardware.assume(config, args.gpu, torch.cuda.device_count(), args.mfu, args.tflops)
        plan = predict(config, assumed, args.read_data, set(map(key_of, args.overrides)))
    echo(json.dumps(render.as_json(plan)) if args.json else render.as_text(plan))
    return 0


def add_gpu_flags(parser: flags.Parser) -> None:
    parser.add_argument(
        "--gpu",
        type=hardware.read_gpu,
        metavar="SIZE|NAME",
        help=f"show which stages fit this GPU: a size such as 80GB, or {', '.join(GPUS)}",
    )
    parser.add_argument(
        "--mfu", type=hardware.read_mfu, metavar="SHARE", help="estimate the duration at this MFU, such as 0.35"
    )
    parser.add_argument(
        "--tflops", type=hardware.read_tflops, metavar="PEAK", help="one GPU's peak TFLOP/s, if --gpu does not tell"
    )
