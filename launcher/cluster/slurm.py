"""The SLURM job and step that this process runs in, if any."""

import contextlib
import os
import re
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from gacc.launcher.cluster import signals
from gacc.launcher.errors import GaccError
from gacc.launcher.io.streams import echo_stderr

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""From here on, step ids stand for the batch script, an `salloc` shell and the like."""
_COMMAND_S = 120

INTERRUPTED = "GACC_INTERRUPTED"
"""The variable in which the script of `gacc submit` names a file. If gacc makes it, the script does not requeue."""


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
    """This job's id. An array's task gives `ARRAY_TASK`, since the last one's own number would name them all."""
    env = os.environ
    if {"SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"} <= env.keys():
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def restarts() -> str:
    return os.environ.get("SLURM_RESTART_COUNT", "0")


def step() -> Step | None:
    """This process's task in an `srun` of several. A lone task or an interactive shell has none."""
    names = ("STEP_ID", "PROCID", "STEP_NUM_TASKS", "NODEID", "STEP_NUM_NODES", "LOCALID")
    values = [os.environ.get(f"SLURM_{name}", "") for name in names]
    if not all(map(str.isdecimal, values)):
        return None
    number, task, tasks, node, nodes, local_task = map(int, values)
    if tasks == 1 or number >= _FIRST_SPECIAL_STEP or _is_in_a_shell():
        return None
    return Step(f"{job_id()}.{restarts()}.{number}", task, tasks, node, nodes, local_task)


def _is_in_a_shell() -> bool:
    """Whether this process runs in a batch script or in the shell of `srun --pty`, and so is alone.

    A job that is started from such a shell inherits its variables, so the task's process has to tell.
    """
    has_pty_port = "SLURM_PTY_PORT" in os.environ
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        title = " ".join(psutil.Process(task.ppid()).cmdline())
        return ".batch]" in title or (has_pty_port and task.pid != os.getpid() and task.terminal() is not None)
    except (KeyError, ValueError, psutil.Error):  # As in a container.
        return has_pty_port and os.environ.get("ENVIRONMENT") != "BATCH"


def node_address() -> str:
    """Where other nodes reach this one. SLURM's name for a node need not resolve."""
    try:
        return command("sinfo", "-h", "-N", "-n", os.environ["SLURMD_NODENAME"], "-o", "%o").split()[0]
    except (GaccError, KeyError, IndexError):
        return socket.gethostname()


def requeue() -> None:
    """Puts a batch job that has saved and stopped back in the queue. SLURM then sends SIGTERM at once.

    A job that no longer counts as running was cancelled, or SLURM is requeueing it already.
    """
    job = job_id()
    if job is None:
        return
    if signals.interrupted():
        with contextlib.suppress(KeyError, OSError):
            Path(os.environ[INTERRUPTED]).touch()
        return
    try:
        with signals.held():
            if _may_requeue(job):
                echo_stderr(f"gacc: requeueing job {job}")
                command("scontrol", "requeue", job)
    except GaccError as error:
        outcome = "left to its batch script to requeue" if INTERRUPTED in os.environ else "not requeued"
        echo_stderr(f"gacc: job {job} is saved but {outcome}. {error}")


def _may_requeue(job: str) -> bool:
    """Whether a job is a running batch job that allows a requeue."""
    answer = command("squeue", "-h", "-j", job, "-O", "State,BatchFlag,Requeue")
    # BatchFlag is 0 for an interactive job, and otherwise counts the script's starts.
    return re.match(r"\s*RUNNING +[1-9]\d* +1\b", answer) is not None


def command(*words: str, env: Mapping[str, str] | None = None) -> str:
    """The output of one of SLURM's programs."""
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            timeout=_COMMAND_S,
        )
    except OSError as error:
        raise GaccError(f"Cannot run {words[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise GaccError(f"{words[0]} gave no answer in {_COMMAND_S} s.") from None
    if done.returncode:
        raise Refused(done.stderr.strip() or f"{words[0]} ended with status {done.returncode}.")
    return done.stdout
