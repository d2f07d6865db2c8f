"""Runs the `gacc` commands of a release's sbatch scripts, with no SLURM. tests/launcher/cluster has tests with one."""

import shlex
import subprocess

from tests.releases.cases import TINY
from tests.releases.commands import gacc

# Runs a script with an `srun` that drops its options, and a `gacc` that only prints its arguments.
_PRINT_COMMANDS = """
srun() { while [[ $1 == -* ]]; do shift; done; "$@"; }
gacc() { printf '%q ' "$@"; echo; }
source "$@"
"""


def _arguments(script, scratch):
    keys = [*TINY.split(), "device=cpu", "ops.backend=torch", "batch.size=8", "data.tokenizer=llama"]
    if script.name != "pretrain.sbatch":
        return ["+recipe=gpt", *keys, f"run.dir={scratch / 'run'}"]
    keys = [key for key in keys if not key.startswith("train.steps=")]
    return [scratch / "runs", "2", "2", *keys, "model.kv_heads=1", "model.ffn=48"]


def check(release, script, scratch):
    command = ["bash", "-c", _PRINT_COMMANDS, "bash", script, *_arguments(script, scratch)]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert lines, f"{script} ran no command"
    for line in lines:
        gacc(*shlex.split(line), cwd=release.inputs, cache=scratch / "cache")
    return f"its {len(lines)} command(s) ran"
