"""`gacc plan`: predict a job's memory, traffic and duration without starting it."""

import argparse
import contextlib
import json
import sys
from dataclasses import replace

from gacc.launcher.cluster import machine
from gacc.launcher.commands import flags
from gacc.launcher.config.overrides import key_of
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io.progress import phase
from gacc.launcher.io.streams import echo
from gacc.launcher.plan import hardware, render
from gacc.launcher.report.gpus import GPUS

_DESCRIPTION = """Predict memory, traffic and duration. It needs no GPU, and never allocates the model.

  gacc plan +recipe=gpt launch.nproc=4
  gacc plan +recipe=gpt model=gpt2_xl data.seq_len=1024 batch.size=512 slurm.nodes=8 slurm.gpus_per_node=8 --gpu h100
  gacc plan +recipe=llama model=llama_8b data.seq_len=4096 --gpu 80GB --fit
  gacc plan +recipe=bert --json

With --fit, the last line holds the overrides to add to `gacc train`. The exit status is 1 if no layout fits."""


def main(argv: list[str]) -> int:
    parser = flags.ConfigParser("plan", _DESCRIPTION)
    add_gpu_flags(parser)
    parser.add_argument("--fit", action="store_true", help="find the fastest speed settings that fit in memory")
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")
    parser.add_argument("--read-data", action="store_true", help="load the data, and take a real micro-batch's shapes")
    args, composer = parser.read(argv)
    config = flags.one_config(composer, args, "plan")
    given = set(map(key_of, args.overrides))
    title = "Searching for a layout that fits" if args.fit else "Planning"
    with phase(title), contextlib.redirect_stdout(sys.stderr):  # The task's code may print.
        machine.import_torch()
        import torch

        from gacc.launcher.plan.fit import fit
        from gacc.launcher.plan.predict import predict

        assumed = hardware.assume(config, args.gpu, torch.cuda.device_count(), args.mfu, args.tflops, args.ram)
        if args.fit:
            found = fit(config, _with_limit(config, assumed, args), args.read_data, given)
            text = json.dumps(render.fit_as_json(found)) if args.json else render.fit_as_text(found)
            status = 0 if found.fits else 1
        else:
            plan = predict(config, assumed, args.read_data, given)
            text = json.dumps(render.as_json(plan)) if args.json else render.as_text(plan)
            status = 0
    echo(text)
    return status


def _with_limit(config: Config, assumed: hardware.Hardware, args: argparse.Namespace) -> hardware.Hardware:
    """Hardware whose memory is known. Without `--gpu`, the GPU is the type that SLURM is asked for, or the one here."""
    import torch

    if assumed.limit is not None:
        return assumed
    gpus_here = torch.cuda.device_count()
    slurm_type = hardware.slurm_type(config).lower()
    if assumed.device == "cuda" and slurm_type in GPUS:
        gpu = hardware.read_gpu(slurm_type)
    elif assumed.device == "cuda" and gpus_here and hardware.is_for_here(config):
        here = torch.cuda.get_device_properties(0)
        gpu = hardware.Gpu(here.name, here.total_memory)
    else:
        raise InputError("--fit needs the memory to fit in. Add --gpu, such as --gpu 80GB, or for CPU ranks --ram.")
    return replace(hardware.assume(config, gpu, gpus_here, args.mfu, args.tflops, args.ram), reason=assumed.reason)


def add_gpu_flags(parser: flags.Parser) -> None:
    parser.add_argument(
        "--gpu",
        type=hardware.read_gpu,
        metavar="SIZE|NAME",
        help=f"show which stages fit this GPU: a size such as 80GB, or {', '.join(GPUS)}",
    )
    parser.add_argument(
        "--ram", type=hardware.read_ram, metavar="SIZE", help="a node's host memory, which the job must fit too"
    )
    parser.add_argument(
        "--mfu", type=hardware.read_mfu, metavar="SHARE", help="estimate the duration at this MFU, such as 0.35"
    )
    parser.add_argument(
        "--tflops", type=hardware.read_tflops, metavar="PEAK", help="one GPU's peak TFLOP/s, if --gpu does not tell"
    )
