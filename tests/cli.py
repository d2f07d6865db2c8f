"""Running the `gacc` command in tests."""

import contextlib
import functools
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from gacc.launcher.commands.main import main
from gacc.launcher.config.load import from_dict

COMMAND = [sys.executable, "-m", "gacc.launcher"]

_ENVIRONMENT = dict(os.environ)  # Before any test changes it.

# For each line of its input it forks `python -m gacc.launcher`, and prints the process id, then the exit status.
# It does not import gacc, so a command still does that in its own order. Triton reads its switch on import, and comes
# with `torch._dynamo`, which every recipe needs, so those are imported only if the switch is already on.
_SERVER = """
import gc, json, os, runpy, sys
import hydra, psutil, pydantic.main, rich.console, rich.progress, yaml
import torch.distributed.elastic.multiprocessing, torch.fx.experimental.symbolic_shapes

assert "triton" not in sys.modules
if os.environ.get("TRITON_INTERPRET") == "1":
    import torch._dynamo
gc.freeze()
for line in sys.stdin:
    if not (pid := os.fork()):
        break
    print(pid, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
else:
    os._exit(0)

sys.argv[1:], cwd, env, streams = json.loads(line)
for number, path in enumerate(streams):
    os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), number)
    os.close(opened)
os.chdir(cwd)
sys.path[0] = os.getcwd()
os.environ.clear()
os.environ.update(env)
runpy.run_module("gacc.launcher", run_name="__main__", alter_sys=True)
"""

_TASK = '''
import os, resource, signal, sys, time
import torch
import torch.distributed as dist


class Line:
    """Fits a line. `trouble` says what the last rank does in its first forward pass."""

    def __init__(self, trouble=None):
        self.trouble = trouble

    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return [index / 8 for index in range(8)]

    def collate(self, samples, seeds):
        return {"x": torch.tensor(samples)[:, None]}

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if self.trouble == "wait":
            open(f"pid-{rank}-{os.getpid()}", "w").close()
            time.sleep(120)
        if self.trouble == "raise" and rank == size - 1:
            raise ZeroDivisionError("planted [/bold]")
        if self.trouble == "die" and rank == size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.trouble == "fault" and rank == size - 1:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        return (model(batch["x"]) - 2 * batch["x"]).float().square().sum()
'''

_RECIPE = """# @package _global_
# A straight line
task: {_target_: line_task.Line}
device: cpu
train: {steps: 2}
batch: {size: 4}
"""


_PROGRESS = re.compile(r"^gacc: [A-Z].*(\.\.\.|: \d+%)\n", re.MULTILINE)


def without_progress(text: str) -> str:
    """Drops the lines that report slow work, since the machine's speed decides whether they are printed."""
    return _PROGRESS.sub("", text)


@dataclass
class Result:
    status: int
    out: str
    err: str

    def __post_init__(self):
        self.err = without_progress(self.err)


def gacc(*args: object, cwd: Path, command: list[str] = COMMAND, env: dict[str, str] | None = None) -> Result:
    """In a new process, as a user runs it."""
    done = subprocess.run([*command, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    return Result(done.returncode, done.stdout, done.stderr)


@functools.cache
def _server() -> subprocess.Popen:
    """It ends when its input closes, with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", _SERVER], cwd=Path(__file__).parent, env=_ENVIRONMENT, **pipes)


def gacc_forked(*args: object, cwd: Path) -> Result:
    """In a new process that has torch imported already, which saves two seconds. It may start ranks.

    Not for tests of start-up itself, or of variables that Python or torch read as they load.
    """
    server, pid = _server(), None
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        request = [list(map(str, args)), str(Path(cwd).absolute()), dict(os.environ), [os.devnull, out.name, err.name]]
        try:
            print(json.dumps(request), file=server.stdin, flush=True)
            pid = int(server.stdout.readline())
            status = int(server.stdout.readline())
        except BaseException:  # Such as the test's time limit. The next test must not read this one's answer.
            _server.cache_clear()
            server.kill()
            if pid is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise
        return Result(status, out.read(), err.read())


def gacc_here(*args: object) -> Result:
    """In this process, which is far cheaper. For command lines that start no ranks."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch("sys.path", [*sys.path]),
    ):
        status = main([str(arg) for arg in args])
    return Result(status, out.getvalue(), err.getvalue())


def line_recipe(folder: Path) -> list[str]:
    """Write a user's own tiny task under `folder`, and return the arguments that train it."""
    (folder / "mine/recipe").mkdir(parents=True)
    (folder / "mine/line_task.py").write_text(_TASK)
    (folder / "mine/recipe/line.yaml").write_text(_RECIPE)
    return ["train", "--config-dir", str(folder / "mine"), "+recipe=line"]


def metrics(run_dir: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def read_config(path):
    return from_dict(yaml.safe_load(path.read_bytes()))
