"""A `torch.optim` class's update alone, on two ranks: on gacc's owners, beside the same class repeated on each rank."""

import argparse
import functools

import torch

from benchmarks import muon, tables
from benchmarks.best import at_their_best
from benchmarks.teams import Step, compare
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.world import World

CLASSES = ("AdamW", "Adafactor")


def repeated(name: str, config: Config, world: World) -> Step:
    model = muon.model_with_gradients(config)
    optimizer = getattr(torch.optim, name)(model.parameters(), muon.LR)
    moved = muon.probe(model.get_parameter(muon.PROBE))

    def step() -> float:
        optimizer.step()
        return moved()

    return step


def main(options: argparse.Namespace) -> None:
    shape = muon.llama_shape("fp32", options.tiny)
    classes = CLASSES[:1] if options.tiny else CLASSES
    for name in options.only or classes:
        target = f"torch.optim.{name}"
        optimizer = {"_target_": target}
        trainers = muon.gacc_trainers(shape, optimizer, options.tiny)
        if name == "AdamW":
            config = muon.llama_config(shape, {"_target_": "gacc.ops.optimizers.AdamW"}, zero_stage=1)
            trainers["gacc's own AdamW, stage 1"] = functools.partial(muon.ours, config)
        peer = {target: functools.partial(repeated, name, muon.llama_config(shape, optimizer))}
        trainers |= at_their_best(peer, 2, options.turns, steps=1)
        figures = compare(trainers, 2, options.turns, steps=1, tolerance=0.03)
        tables.optimizers(f"An update of {name} on two ranks", figures)
