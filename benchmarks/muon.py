"""The Muon update alone, on two ranks: gacc's sharded step beside `torch.optim.Muon` repeated on each rank."""

import argparse
import contextlib
import functools
import itertools
import zlib
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import tables
from benchmarks.best import at_their_best
from benchmarks.teams import Step, Trainer, compare
from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.interface import local_part
from gacc.ops.shard import Update

LR = 1e-3
DECAY = 0.1
SHAPES = {
    "fp32": {"layers": 8, "hidden": 576, "heads": 9, "kv_heads": 3, "ffn": 1536},
    "bf16": {"layers": 4, "hidden": 128, "heads": 4, "kv_heads": 2, "ffn": 384},
}
"""Eight blocks of `llama_135m`; and `llama_tiny`, since a CPU with no bf16 units takes up to 100 times as long."""
PROBE = "model.layers.0.mlp.up_proj.weight"


def llama_shape(dtype: str, tiny: bool) -> dict[str, int]:
    if tiny:
        return SHAPES[dtype] | {"layers": 2, "hidden": 72, "ffn": 96}
    return SHAPES[dtype]


def llama_config(shape: dict[str, int], optimizer: dict[str, str], zero_stage: int = 0) -> Config:
    task = {"_target_": "gacc.recipes.llama.LlamaTask", "model": shape, "data": {"tokenizer": "bytes"}}
    return from_dict({"task": task, "device": "cpu", "optimizer": optimizer, "sharding": {"stage": zero_stage}})


def gacc_trainers(shape: dict[str, int], optimizer: dict[str, str], tiny: bool) -> dict[str, Trainer]:
    zero_stages = (1,) if tiny else (0, 1, 3)
    trainers = {}
    for zero_stage in zero_stages:
        trainers[f"gacc, stage {zero_stage}"] = functools.partial(ours, llama_config(shape, optimizer, zero_stage))
    return trainers


def gradient(name: str, numel: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(numel, generator=generator) * 1e-3


def model_with_gradients(config: Config) -> torch.nn.Module:
    model = make_model(make_task(config), config.seed)
    for name, parameter in model.named_parameters():
        parameter.grad = gradient(name, parameter.numel()).view_as(parameter)
    return model


def _local_values(weight: Tensor) -> Tensor:
    _, values = local_part(weight)
    return values


def probe(weight: Tensor) -> Step:
    """In place of a loss: how far, on average, this rank's elements of a matrix have moved."""
    first = _local_values(weight).clone()
    return lambda: (_local_values(weight) - first).abs().mean().item()


def ours(config: Config, world: World) -> Step:
    """It includes the all-gather of the new weights, which the peer does not need."""
    state = build_job(config, world).state
    steps = itertools.count(1)
    state.engine.wait()
    for piece in state.shard.pieces:
        piece.grad.copy_(gradient(piece.name, piece.spec.numel).narrow(0, piece.offset, len(piece.grad)))
    matrices = state.model.get_submodule("model.layers.0.mlp").parameters()
    moved = probe(max(matrices, key=lambda matrix: len(_local_values(matrix))))

    def step() -> float:
        state.optimizer.step(state.shard, Update(next(steps), LR, 1.0, frozenset(state.shard.rules)))
        state.engine.publish()
        state.engine.wait()
        return moved()

    return step


def in_fp32() -> Any:
    """Makes `torch.optim.Muon` iterate in fp32, for which it has no setting."""
    return mock.patch.object(Tensor, "bfloat16", Tensor.clone)


def theirs(config: Config, world: World) -> Step:
    model = model_with_gradients(config)
    matrices = []
    others = []
    for name, parameter in model.named_parameters():
        if ".layers." in name and parameter.dim() == 2:
            matrices.append(parameter)
        else:
            others.append(parameter)
    muon = torch.optim.Muon(matrices, LR, DECAY, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, LR, fused=True)
    precision = in_fp32 if config.optimizer.ns_dtype == "fp32" else contextlib.nullcontext
    moved = probe(model.get_parameter(PROBE))

    def step() -> float:
        with precision():
            muon.step()
        adamw.step()
        return moved()

    return step


def main(options: argparse.Namespace) -> None:
    for dtype in options.only or SHAPES:
        shape = llama_shape(dtype, options.tiny)
        optimizer = {"_target_": "gacc.ops.optimizers.Muon", "ns_dtype": dtype}
        trainers = gacc_trainers(shape, optimizer, options.tiny)
        peer = {"torch.optim.Muon": functools.partial(theirs, llama_config(shape, optimizer))}
        trainers |= at_their_best(peer, 2, options.turns, steps=1)
        figures = compare(trainers, 2, options.turns, steps=1, tolerance=0.03)
        tables.optimizers(f"A Muon update on two ranks, iterating in {dtype}", figures)
