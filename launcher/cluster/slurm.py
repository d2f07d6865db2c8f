"""The SLURM job and step that this process runs in, if any."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass

from gacc.launcher.cluster import signals
from gacc.launcher.errors import GaccError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""From here on, step ids stand for the batch script, an `salloc` shell and the like."""
_COMMAND_S = 120


class Refused(GaccError):
    """One of SLURM's programs ran, and said no."""


@dataclass(frozen=True)
class Step:
    """One task of an `srun` that started several."""

    name: str
    """Unique among a cluster's steps, a requeued job's included."""
    task: int
    tasks: int
    node: int
    nodes: int
    local_task: int


def job_id() -> str | None:
    """An array's last task has the array's own number, which would name all its tasks to `scontrol`."""
    env = os.environ
    if {"SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"} <= env.keys():
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def restarts() -> str:
    return os.environ.get("SLURM_RESTART_COUNT", "0")


def step() -> Step | None:
    """None also for a lone task and in an interactive shell, which launch as on any one machine."""
    names = ("STEP_ID", "PROCID", "STEP_NUM_TASKS", "NODEID", "STEP_NUM_NODES", "LOCALID")
    values = [os.environ.get(f"SLURM_{name}", "") for name in names]
    if not all(map(str.isdecimal, values)) or "SLURM_PTY_PORT" in os.environ:
        return None
    number, task, tasks, node, nodes, local_task = map(int, values)
    if tasks == 1 or number >= _FIRST_SPECIAL_STEP:
        return None
    return Step(f"{job_id()}.{restarts()}.{number}", task, tasks, node, nodes, local_task)


def node_address() -> str:
    """Where other nodes reach this one. SLURM's name for a node need not resolve."""
    try:
        return command("sinfo", "-h", "-N", "-n", os.environ["SLURMD_NODENAME"], "-o", "%o").split()[0]
    except (GaccError, KeyError, IndexError):
        return socket.gethostname()


def requeue() -> None:
    """Put a batch job that has saved and stopped back in the queue. SLURM then sends SIGTERM at once.

    A job that no longer counts as running was cancelled, or SLURM is requeueing it already.
    """
    if (job := job_id()) is None or signals.interrupted():
        return
    try:
        with signals.held():
            if command("squeue", "-h", "-j", job, "-O", "State,BatchFlag,Requeue").split() == ["RUNNING", "1", "1"]:
                print(f"gacc: requeueing job {job}", file=sys.stderr, flush=True)
                command("scontrol", "requeue", job)
    except GaccError as error:
        print(f"gacc: job {job} is saved but not requeued. {error}", file=sys.stderr, flush=True)


def command(*words: str) -> str:
    """The output of one of SLURM's programs."""
    try:
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_COMMAND_S
        )
    except OSError as error:
        raise GaccError(f"Cannot run {words[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise GaccError(f"{words[0]} gave no answer in {_COMMAND_S} s.") from None
    if done.returncode:
        raise Refused(done.stderr.strip() or f"{words[0]} ended with status {done.returncode}.")
    return done.stdout
