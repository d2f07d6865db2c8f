"""A tiny task that gets into trouble on demand, and jobs that run it in the background."""

import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.cli import COMMAND, gacc_here, metrics

_TASK = '''
import os, signal, time
from pathlib import Path
import torch
import torch.distributed as dist


class Troubled:
    """The last rank does `does` in its third forward pass, once for each working directory unless `always`."""

    def __init__(self, does=None, during="train", always=False, slow_start=0):
        self.does, self.during, self.always, self.slow_start, self.calls = does, during, always, slow_start, 0
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        Path(f"rank-{self.rank}-of-{self.size}-{os.getpid()}").write_text(os.environ.get("SLURMD_NODENAME", ""))

    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def dataset(self, split):
        time.sleep(self.slow_start if self.rank == 0 and split == "train" else 0)
        return [index / 24 for index in range(24)]

    def collate(self, samples, seeds):
        return {"x": torch.tensor(samples)[:, None]}

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        self.calls += model.training == (self.during == "train")
        if self.does and self.calls == 3 and self.rank == self.size - 1:
            if self.always or not Path("troubled").exists():
                Path("troubled").touch()
                self.act()
        if self.does == "dawdle":
            time.sleep(0.1)
        loss = (model(batch["x"]) - 2 * batch["x"]).float().square().sum()
        return loss * float("nan") if self.does == "diverge" else loss

    def act(self):
        if self.does.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[self.does])
        if self.does == "raise":
            raise ZeroDivisionError("planted")
        if self.does == "stall_save":
            os.fsync = lambda _: time.sleep(600)
        if self.does == "slow_save":
            from gacc.launcher.checkpoint import tensor_file

            raw, waits = tensor_file.raw, [1.5] * 5
            tensor_file.raw = lambda chunk: (time.sleep(waits.pop() if waits else 0), raw(chunk))[1]
        if self.does == "kill_launcher":
            os.kill(os.getppid(), signal.SIGKILL)
        while self.does == "pause" and not Path("go").exists():
            time.sleep(0.02)
'''

_RECIPE = """# @package _global_
task: {_target_: troubled_task.Troubled}
device: cpu
train: {steps: 8}
batch: {size: 8}
"""


def recipe(folder):
    """Write the task under `folder`, and return the arguments that choose it."""
    (folder / "mine/recipe").mkdir(parents=True, exist_ok=True)
    (folder / "mine/troubled_task.py").write_text(_TASK)
    (folder / "mine/recipe/troubled.yaml").write_text(_RECIPE)
    return ["--config-dir", str(folder / "mine"), "+recipe=troubled"]


def until(condition, pause_s=0.05):
    """The test's own time limit ends a wait that never succeeds."""
    while not (result := condition()):
        time.sleep(pause_s)
    return result


@contextmanager
def paused_job(folder, *overrides):
    """A job in its own process group, in the middle of its third update. It goes on when the file `go` exists."""
    line = [*COMMAND, "train", *recipe(folder), "run.dir=run", "task.does=pause", *overrides]
    with subprocess.Popen(
        line, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        family = []
        try:
            until(lambda: (folder / "troubled").exists() or job.poll() is not None)
            assert job.poll() is None, job.stderr.read()
            family = psutil.Process(job.pid).children(recursive=True)
            yield job, family
        finally:
            job.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def rank_pids(folder):
    return [int(mark.name.rpartition("-")[2]) for mark in folder.glob("rank-*")]


def steps(run: Path):
    return [row["step"] for row in metrics(run) if row["kind"] == "train"]


def checkpoints(run: Path):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def weights(run: Path):
    result = gacc_here("export", run, out := run.with_name(f"{run.name}-export"))
    assert result.status == 0, result.err
    return (out / "model.safetensors").read_bytes()
