"""The LAMB update alone, clipping included, on the engine workload's tensors and one thread."""

import argparse
import functools
import itertools
from importlib.util import find_spec

import torch

from benchmarks import tables
from benchmarks.best import at_their_best
from benchmarks.teams import Step, compare
from benchmarks.workload import LR, Workload, decay_groups, engine_workload
from gacc.launcher.cluster import allocator
from gacc.launcher.distributed.world import World
from gacc.ops import backends
from gacc.ops.optimizers import Lamb
from gacc.ops.shard import Piece, Rule, Shard, Update


def _model(work: Workload) -> torch.nn.Module:
    model = work.model()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) * 1e-3
    return model


def _probe(model: torch.nn.Module) -> float:
    """In place of a loss: the last bias starts at 0, so this is how far it has moved."""
    return list(model.parameters())[-1].norm().item()


def ours(work: Workload, backend: str, world: World) -> Step:
    model = _model(work)
    lamb = Lamb()
    steps = itertools.count(1)
    pieces = [Piece(name, 0, p.grad.view(-1), p.detach().view(-1)) for name, p in model.named_parameters()]
    rules = {name: Rule(decays=p.dim() > 1) for name, p in model.named_parameters()}
    shard = Shard(pieces, rules, lamb.moments, backends.load(backend), world.device)
    allocator.configure(on_cpu=True)  # As in a run.

    def step() -> float:
        norm = shard.passes.grad_norms(1.0).sum().sqrt().item()
        clip_factor = min(1.0, 1 / (norm + 1e-6))
        lamb.step(shard, Update(next(steps), LR, clip_factor, frozenset(rules)))
        return _probe(model)

    return step


def timm(work: Workload, world: World) -> Step:
    from timm.optim import Lamb as TimmLamb

    model = _model(work)
    optimizer = TimmLamb(decay_groups(model), LR, always_adapt=True, max_grad_norm=None)

    def step() -> float:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return _probe(model)

    return step


def main(options: argparse.Namespace) -> None:
    work = engine_workload(options.tiny)
    backend = "torch" if options.tiny else "inductor"
    trainers = {
        "gacc": functools.partial(ours, work, backend),
        "gacc, with no compiler": functools.partial(ours, work, "torch"),
    }
    if find_spec("timm"):
        trainers |= at_their_best({"timm": functools.partial(timm, work)}, 1, options.turns, steps=3)
    figures = compare(trainers, 1, options.turns, steps=3, tolerance=0.02)
    rows = [(name, each.timing(), figures["gacc"].speed_over(each)) for name, each in figures.items()]
    tables.table("Clipping and a LAMB update", ("", "ms", "speed of gacc"), rows)
