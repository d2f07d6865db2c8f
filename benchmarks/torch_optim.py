"""A `torch.optim` class's update alone, on two ranks: on gacc's owners, beside the same class repeated on each rank."""

import argparse
import functools

import torch

from benchmarks import muon, tables
from benchmarks.best import at_their_best
from benchmarks.teams import Step, compare
from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.world import World

CLASSES = ("AdamW", "Adafactor")


def _config(shape: dict[str, int], target: str, stage: int = 0) -> Config:
    task = {"_target_": "gacc.recipes.llama.LlamaTask", "model": shape, "data": {"tokenizer": "bytes"}}
    return from_dict({"task": task, "device": "cpu", "optimizer": {"_target_": target}, "sharding": {"stage": stage}})


def repeated(name: str, config: Config, world: World) -> Step:
    model = make_model(make_task(config), config.seed)
    for key, parameter in model.named_parameters():
        parameter.grad = muon.gradient(key, parameter.numel()).view_as(parameter)
    optimizer = getattr(torch.optim, name)(model.parameters(), muon.LR)
    moved = muon.probe(model.get_parameter(muon.PROBE))

    def step() -> float:
        optimizer.step()
        return moved()

    return step


def main(options: argparse.Namespace) -> None:
    shape = muon.SHAPES["fp32"] | ({"layers": 2, "hidden": 72, "ffn": 96} if options.tiny else {})
    for name in options.only or CLASSES[: 1 if options.tiny else None]:
        stages = (1,) if options.tiny else (0, 1, 3)
        configs = {f"gacc, stage {stage}": _config(shape, f"torch.optim.{name}", stage) for stage in stages}
        if name == "AdamW":
            configs["gacc's own AdamW, stage 1"] = _config(shape, "gacc.ops.optimizers.AdamW", 1)
        trainers = {label: functools.partial(muon.ours, config) for label, config in configs.items()}
        peer = {f"torch.optim.{name}": functools.partial(repeated, name, _config(shape, f"torch.optim.{name}"))}
        peer = at_their_best(peer, 2, options.turns, steps=1)
        figures = compare(trainers | peer, 2, options.turns, 1, tolerance=0.03)
        *_, plain = figures.values()
        rows = [(label, f.timing(), f"{f.sent / 1e6:.0f}", f.speed_over(plain)) for label, f in figures.items()]
        tables.table(f"An update of {name} on two ranks", ("", "ms", "MB sent", "speed"), rows)
