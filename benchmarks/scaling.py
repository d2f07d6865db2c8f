"""The engine's own time, outside forward and backward, as the parameters and the tensors grow."""

import argparse
import functools
import statistics
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks import tables
from benchmarks.ours import Running
from benchmarks.teams import Step, compare
from gacc.launcher.distributed.world import World

WARM_UP = 2


@dataclass
class Layers:
    tensors: int
    width: int

    def model(self) -> nn.Module:
        return nn.ModuleList(nn.Linear(self.width, self.width, bias=False) for _ in range(self.tensors))

    def dataset(self, split: str) -> range | None:
        return range(100) if split == "train" else None

    def collate(self, samples: list[int], seeds: list[int]) -> dict[str, Tensor]:
        return {"x": torch.ones(len(samples), self.width)}

    def count(self, batch: dict[str, Tensor]) -> int:
        return len(batch["x"])

    def loss(self, model: nn.ModuleList, batch: dict[str, Tensor]) -> Tensor:
        return torch.stack([layer(batch["x"]).square().mean(1) for layer in model]).sum()


def own_time(task: Layers, backend: str, world: World) -> Step:
    """In place of a loss, each step gives its seconds outside the micro-batches. No overlap hides any."""
    tree = {
        "task": {"_target_": f"{__name__}.Layers", **vars(task)},
        "batch": {"size": 2},
        "ops": {"backend": backend},
        "optimizer": {"_target_": "gacc.ops.optimizers.Lamb"},
        "bucket": {"overlap": False},
        "sharding": {"overlap": False},
    }
    running = Running(tree, world)
    train = running.job.runner.train
    inside = []

    def timed(*arguments: object) -> object:
        started = time.perf_counter()
        losses = train(*arguments)
        world.gather(None)  # Waiting for the other rank's backward is not the engine's time.
        inside.append(time.perf_counter() - started)
        return losses

    running.job.runner.train = timed

    def step() -> float:
        started = time.perf_counter()
        running()
        return time.perf_counter() - started - inside.pop()

    return step


def main(options: argparse.Namespace) -> None:
    width = 16 if options.tiny else 512
    backend = "torch" if options.tiny else "inductor"
    tasks = {
        "base": Layers(40, width),
        "10x the parameters": Layers(40, round(width * 10**0.5)),
        "10x the tensors and parameters": Layers(400, width),
        "10x the tensors alone": Layers(400, round(width / 10**0.5)),
    }
    trainers = {name: functools.partial(own_time, task, backend) for name, task in tasks.items()}
    figures = compare(trainers, 2, options.turns, steps=2, warm_up=WARM_UP, tolerance=1)
    seconds = {name: statistics.median_high(each.losses[WARM_UP:]) for name, each in figures.items()}
    rows = []
    for name, task in tasks.items():
        parameters = task.tensors * task.width**2
        growth = seconds[name] / seconds["base"]
        rows.append((name, task.tensors, f"{parameters / 1e6:.1f}M", f"{seconds[name] * 1e3:.0f}", f"{growth:.1f}x"))
    tables.table("LAMB at stage 1 on two ranks", ("", "tensors", "parameters", "the engine's ms", "growth"), rows)
