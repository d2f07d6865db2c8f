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
from benchmarks.teams import Step, compare
from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.interface import local_part
from gacc.ops.shard import Update

LR, DECAY = 1e-3, 0.1
SHAPES = {
    "fp32": {"layers": 8, "hidden": 576, "heads": 9, "kv_heads": 3, "ffn": 1536},
    "bf16": {"layers": 4, "hidden": 128, "heads": 4, "kv_heads": 2, "ffn": 384},
}
"""Eight blocks of `llama_135m`; and `llama_tiny`, since a CPU with no bf16 units takes up to 100 times as long."""
PROBE = "model.layers.0.mlp.up_proj.weight"


def _config(shape: dict[str, int], dtype: str, stage: int = 0) -> Config:
    task = {"_target_": "gacc.recipes.llama.LlamaTask", "model": shape, "data": {"tokenizer": "bytes"}}
    optimizer = {"_target_": "gacc.ops.optimizers.Muon", "ns_dtype": dtype}
    return from_dict({"task": task, "device": "cpu", "optimizer": optimizer, "sharding": {"stage": stage}})


def gradient(name: str, numel: int) -> Tensor:
    return torch.randn(numel, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 1e-3


def probe(weight: Tensor) -> Step:
    """In place of a loss: how far, on average, this rank's elements of a matrix have moved."""
    first = local_part(weight)[1].clone()
    return lambda: (local_part(weight)[1] - first).abs().mean().item()


def ours(config: Config, world: World) -> Step:
    """It includes the all-gather of the new weights, which the peer does not need."""
    state, steps = build_job(config, world).state, itertools.count(1)
    state.engine.wait()
    for piece in state.shard.pieces:
        piece.grad.copy_(gradient(piece.name, piece.spec.numel).narrow(0, piece.offset, len(piece.grad)))
    moved = probe(max(state.model.get_submodule("model.layers.0.mlp").parameters(), key=_held))

    def step() -> float:
        state.optimizer.step(state.shard, Update(next(steps), LR, 1.0, frozenset(state.shard.rules)))
        state.engine.publish()
        state.engine.wait()
        return moved()

    return step


def _held(weight: Tensor) -> int:
    return len(local_part(weight)[1])


def in_fp32() -> Any:
    """Makes `torch.optim.Muon` iterate in fp32, for which it has no setting."""
    return mock.patch.object(Tensor, "bfloat16", Tensor.clone)


def theirs(config: Config, world: World) -> Step:
    model = make_model(make_task(config), config.seed)
    named = dict(model.named_parameters())
    for name, parameter in named.items():
        parameter.grad = gradient(name, parameter.numel()).view_as(parameter)
    matrices = [named.pop(name) for name, p in list(named.items()) if ".layers." in name and p.dim() == 2]
    muon = torch.optim.Muon(matrices, LR, DECAY, adjust_lr_fn="match_rms_adamw")
    adamw, moved = torch.optim.AdamW(named.values(), LR, fused=True), probe(model.get_parameter(PROBE))

    def step() -> float:
        with in_fp32() if config.optimizer.ns_dtype == "fp32" else contextlib.nullcontext():
            muon.step()
        adamw.step()
        return moved()

    return step


def main(options: argparse.Namespace) -> None:
    for dtype in options.only or SHAPES:
        shape = SHAPES[dtype] | ({"layers": 2, "hidden": 72, "ffn": 96} if options.tiny else {})
        stages = (1,) if options.tiny else (0, 1, 3)
        trainers = {f"gacc, stage {stage}": functools.partial(ours, _config(shape, dtype, stage)) for stage in stages}
        peer = {"torch.optim.Muon": functools.partial(theirs, _config(shape, dtype))}
        figures = compare(
            trainers | at_their_best(peer, 2, options.turns, steps=1), 2, options.turns, 1, tolerance=0.03
        )
        *_, repeated = figures.values()
        rows = [(name, f.timing(), f"{f.sent / 1e6:.0f}", f.speed_over(repeated)) for name, f in figures.items()]
        tables.table(f"A Muon update on two ranks, iterating in {dtype}", ("", "ms", "MB sent", "speed"), rows)
