"""The optimizer passes in torch ops: the CPU path, and the reference for the Triton kernels.

Each formula is written once. Eager mode runs it on tiles that fit the cache; `torch.compile` fuses it
into one loop over a whole piece.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gacc.ops.shard import Adam, Piece, Rule, Update, upload

CPU_TILE = 1 << 16
GPU_TILE = 1 << 24
ROW = 1024
"""Compiled sums run along rows of this length. One fp32 sum over millions of elements is off by 0.1%."""
SMALLEST_COMPILED = 8 * ROW

Scalars = Any
"""A tuple of floats in eager mode; a vector when compiled, so that new values do not recompile."""


def _sum_of_squares(x: Tensor) -> Tensor:
    total = x.square().sum(-1)
    return total.double().sum().float() if total.dim() else total


def _advance(grad: Tensor, m: Tensor, v: Tensor, scalars: Scalars) -> None:
    grad_scale, gain1, gain2, *_ = scalars
    g = grad.float() * grad_scale
    m.lerp_(g, gain1)
    v.lerp_(g.square_(), gain2)


def _direction(p: Tensor, m: Tensor, v: Tensor, scalars: Scalars) -> Tensor:
    *_, correction1, correction2, eps, decay, _ = scalars
    direction: Tensor = (m * correction1).div_((v * correction2).sqrt_().add_(eps)).add_(p * decay)
    return direction


def _descend(p: Tensor, weight: Tensor | None, change: Tensor) -> None:
    p.sub_(change)
    if weight is not None:
        weight.copy_(p)


def _norm(grad: Tensor, scalars: Scalars) -> Tensor:
    return _sum_of_squares(grad.float() * scalars[0])


def _adamw(grad: Tensor, p: Tensor, weight: Tensor | None, m: Tensor, v: Tensor, scalars: Scalars) -> None:
    _advance(grad, m, v, scalars)
    _descend(p, weight, _direction(p, m, v, scalars).mul_(scalars[-1]))


def _lamb_moments(
    grad: Tensor, p: Tensor, weight: Tensor | None, m: Tensor, v: Tensor, scalars: Scalars
) -> tuple[Tensor, Tensor]:
    _advance(grad, m, v, scalars)
    measured = p if weight is None else weight.float()
    return _sum_of_squares(measured), _sum_of_squares(_direction(p, m, v, scalars))


def _lamb_apply(p: Tensor, weight: Tensor | None, m: Tensor, v: Tensor, ratio: Tensor, scalars: Scalars) -> None:
    _descend(p, weight, _direction(p, m, v, scalars).mul_(ratio * scalars[-1]))


def _sgd(grad: Tensor, p: Tensor, weight: Tensor | None, velocity: Tensor | None, scalars: Scalars) -> None:
    grad_scale, momentum, decay, lr = scalars
    g = (grad.float() * grad_scale).add_(p * decay)
    if velocity is not None:
        g = velocity.mul_(momentum).add_(g)
    _descend(p, weight, g * lr)


@functools.cache
def _compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(formula, fullgraph=True)


@dataclass(frozen=True)
class _Tile:
    name: str
    index: int
    rule: Rule
    compiled: bool
    grad: Tensor
    master: Tensor
    weight: Tensor | None
    moments: tuple[Tensor, ...]

    def run(self, formula: Callable[..., Any], *tensors: Tensor | None, scalars: tuple[float, ...]) -> Any:
        if self.compiled:
            return _compiled(formula)(*tensors, upload(scalars, torch.float32, self.grad.device))
        return formula(*tensors, scalars)

    def rates(self, decay: float, lr: float) -> tuple[float, float]:
        return decay if self.rule.decays else 0.0, lr * self.rule.lr_multiplier

    def scalars(self, adam: Adam) -> tuple[float, ...]:
        return (*adam[:-2], *self.rates(adam.decay, adam.lr))


def _tiles(piece: Piece, index: int, rule: Rule, compiled: bool) -> Iterator[_Tile]:
    def tile(start: int, end: int, rows: bool) -> _Tile:
        def cut(tensor: Tensor) -> Tensor:
            if not rows:
                return tensor[start:end]
            part = tensor[start:end].view(-1, ROW).detach()
            torch._dynamo.maybe_mark_dynamic(part, 0)
            return part

        weight = None if piece.weight is None else cut(piece.weight)
        moments = tuple(map(cut, piece.moments.values()))
        return _Tile(piece.name, index, rule, rows, cut(piece.grad), cut(piece.master), weight, moments)

    length = len(piece.grad)
    fused = length // ROW * ROW if compiled and length >= SMALLEST_COMPILED else 0
    if fused:
        yield tile(0, fused, rows=True)
    size = CPU_TILE if piece.grad.device.type == "cpu" else GPU_TILE
    for start in range(fused, length, size):
        yield tile(start, start + size, rows=False)


class TorchPasses:
    def __init__(
        self, pieces: Sequence[Piece], rules: Mapping[str, Rule], device: torch.device, compiled: bool = False
    ) -> None:
        index = {name: position for position, name in enumerate(rules)}
        self._tiles = [
            tile for piece in pieces for tile in _tiles(piece, index[piece.name], rules[piece.name], compiled)
        ]
        self._count = len(rules)
        self._device = device

    def _used(self, used: frozenset[str]) -> list[_Tile]:
        return [tile for tile in self._tiles if tile.name in used]

    def _by_tensor(self, tiles: Sequence[_Tile], sums: list[Tensor]) -> Tensor:
        totals = torch.zeros(self._count, dtype=torch.float64, device=self._device)
        if tiles:
            owners = upload([tile.index for tile in tiles], torch.int64, self._device)
            totals.index_add_(0, owners, torch.stack(sums).double())
        return totals

    def grad_norms(self, grad_scale: float) -> Tensor:
        return self._by_tensor(self._tiles, [t.run(_norm, t.grad, scalars=(grad_scale,)) for t in self._tiles])

    def adamw(self, adam: Adam, used: frozenset[str]) -> None:
        for t in self._used(used):
            t.run(_adamw, t.grad, t.master, t.weight, *t.moments, scalars=t.scalars(adam))

    def lamb_moments(self, adam: Adam, used: frozenset[str], master_norm: bool) -> Tensor:
        tiles = self._used(used)
        sums = [
            t.run(
                _lamb_moments,
                t.grad,
                t.master,
                None if master_norm else t.weight,
                *t.moments,
                scalars=t.scalars(adam),
            )
            for t in tiles
        ]
        return torch.stack([self._by_tensor(tiles, [pair[row] for pair in sums]) for row in (0, 1)])

    def lamb_apply(self, adam: Adam, used: frozenset[str], ratios: Tensor) -> None:
        each = ratios.unbind()
        for t in self._used(used):
            t.run(_lamb_apply, t.master, t.weight, *t.moments, each[t.index].detach(), scalars=t.scalars(adam))

    def sgd(self, update: Update, momentum: float, decay: float) -> None:
        for t in self._used(update.used):
            scalars = (update.grad_scale, momentum, *t.rates(decay, update.lr))
            t.run(_sgd, t.grad, t.master, t.weight, t.moments[0] if momentum else None, scalars=scalars)
