"""A tiny task that runs out of memory on demand."""

import pytest

from tests.cli import metrics

_TASK = '''
import random, resource, weakref
from pathlib import Path
import psutil
import torch
import torch.distributed as dist
from torch import nn
from gacc.launcher.checkpoint import tensor_file

models = weakref.WeakSet()
memories = weakref.WeakSet()


def is_last_rank():
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


def run_out():
    with open("ran-out", "a") as file:
        file.write("x")
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Block(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk = quirk
        self.linear = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8) if quirk == "batch_norm" else nn.LayerNorm(8)
        self.dropout = nn.Dropout(0.2)
        self.register_buffer("seen", torch.zeros(1, 8))

    def forward(self, x):
        memories.update(tensor.untyped_storage() for tensor in (x, self.linear.weight))
        if self.quirk == "in_place":
            x = x.relu_()
        if self.quirk == "buffer" and self.training:
            self.seen += x.detach().mean(0)
        if self.quirk == "noise":
            x = x + torch.randn_like(x)
        if self.quirk == "python_noise":
            x = x * random.random()
        return x + self.dropout(self.norm(self.linear(x)))


class Hungry:
    """From its fourth update, the last rank runs out of memory in the phase `where`.

    It does so `times` times in a working directory, and only with more than `fits` samples in a micro-batch.
    """

    def __init__(self, where=None, times=1, fits=0, quirk=None, ballast=0):
        self.where, self.times, self.fits, self.quirk, self.ballast = where, times, fits, quirk, ballast

    def strike(self, where, samples=100):
        so_far = len(Path("ran-out").read_text()) if Path("ran-out").exists() else 0
        is_late = Clock.step >= 3 or where == "model"
        if where == self.where and is_late and is_last_rank() and samples > self.fits and so_far < self.times:
            run_out()

    def model(self):
        assert not models, "an earlier start's model is still held"
        assert not memories, "an earlier start's weights or activations are still held"
        Clock.task = self
        self.strike("model")
        model = nn.Sequential(nn.Linear(1, 8), Block(self.quirk), Block(self.quirk), nn.Linear(8, 1))
        models.add(model)
        return model

    def blocks(self, model):
        return model[1:3]

    def dataset(self, split):
        return [index / 24 for index in range(24)]

    def collate(self, samples, seeds):
        return {"x": torch.tensor(samples)[:, None]}

    def count(self, batch):
        return len(batch["x"])

    def metrics(self, model, batch):
        return {"mean": batch["x"].sum()}

    def loss(self, model, batch):
        x = batch["x"]
        self.strike("loss" if model.training else "eval", len(x))
        output = model(x)
        if output.requires_grad:
            output.register_hook(lambda _: self.strike("backward", len(x)))
        if self.ballast and Clock.step >= 3 and is_last_rank():
            if x.is_cpu:
                room = psutil.Process().memory_info().vms + 2.5 * self.ballast
                resource.setrlimit(resource.RLIMIT_AS, (int(room), -1))
            else:  # Other tests share the GPU.
                whole = torch.cuda.get_device_properties(x.device).total_memory
                torch.cuda.set_per_process_memory_fraction(2.5 * self.ballast / whole)
            x.new_empty(len(x), self.ballast, dtype=torch.uint8)
        if self.quirk == "in_batch":
            output = output - output.mean()
        return (output - 2 * x).square().sum()


class Clock:
    step = 0

    def on_start(self, run):
        Clock.step = run.step
        run.log(began=1)
        raw = tensor_file.raw  # The thread that writes a checkpoint calls it.
        tensor_file.raw = lambda chunk: Clock.task.strike("save") or raw(chunk)

    def on_update(self, run, row):
        Clock.step = run.step
        Clock.task.strike("callback")
        if run.step == 5 and is_last_rank() and Path("crash").exists():
            Path("crash").unlink()
            raise ZeroDivisionError("planted")
'''

_RECIPE = """# @package _global_
task: {_target_: hungry_task.Hungry}
callbacks: {clock: {_target_: hungry_task.Clock}}
device: cpu
train: {steps: 6}
batch: {size: 16}
eval: {every: 2}
"""


def recipe(folder):
    """Write the task under `folder`, and return the arguments that choose it."""
    (folder / "mine/recipe").mkdir(parents=True, exist_ok=True)
    (folder / "mine/hungry_task.py").write_text(_TASK)
    (folder / "mine/recipe/hungry.yaml").write_text(_RECIPE)
    return ["--config-dir", str(folder / "mine"), "+recipe=hungry"]


def times_run_out(folder):
    return len((folder / "ran-out").read_text())


def assert_same_curve(run, calm):
    """The two runs have the same rows, apart from times and memory."""
    for row, expected in zip(metrics(run), metrics(calm), strict=True):
        numbers = {name: expected[name] for name in ("loss", "grad_norm", "eval_loss") if name in expected}
        assert [row[name] for name in ("kind", "attempt", "step")] == [
            expected[name] for name in ("kind", "attempt", "step")
        ]
        assert {name: row[name] for name in numbers} == pytest.approx(numbers, rel=1e-4)
