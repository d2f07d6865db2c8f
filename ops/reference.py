"""The optimizer passes in torch ops: the CPU path, and the reference for the Triton kernels.

Each formula is written once. Eager mode runs it on tiles that fit the cache; `torch.compile` fuses it
into one loop over a whole piece. Adam's bias corrections are folded into the other scalars: the direction
is `stretch` x (m / (sqrt(v) + eps') + decay' p), which saves two passes over each tile.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gacc.ops.shard import Adam, Piece, Rule, Update, upload
from gacc.ops.torch_private import fused_adamw_, mark_dynamic

CPU_TILE = 1 << 16
GPU_TILE = 1 << 24
ROW = 1024
"""The length of the rows along which compiled sums run. One fp32 sum over millions of elements is off by 0.1%."""
SMALLEST_COMPILED = 8 * ROW
_UNBIASED_STEP = torch.tensor(math.inf, device="cpu")
"""A step count at which torch's own bias corrections are 1."""

Scalars = Any
"""A formula's scalars: floats in eager mode, and a vector when compiled, so that new values do not recompile."""
Scalar = float | Tensor


def scratch_bytes(device: str, longest_piece: int) -> int:
    """The most temporary memory that an eager pass takes: two fp32 tiles."""
    return 2 * 4 * min(CPU_TILE if device == "cpu" else GPU_TILE, longest_piece)


def _add(x: Tensor, y: Tensor, factor: Scalar) -> Tensor:
    if isinstance(factor, Tensor):
        return x.addcmul_(y, factor)
    return x.add_(y, alpha=factor) if factor else x


def _lerp(x: Tensor, y: Tensor, gain: Scalar) -> Tensor:
    return x.add_((y - x) * gain) if isinstance(gain, Tensor) else x.lerp_(y, gain)


def _sum_of_squares(x: Tensor) -> Tensor:
    if x.dim() == 1:
        return x.dot(x)
    return x.square().sum(1).double().sum()


def _advance(grad: Tensor, m: Tensor, v: Tensor, scalars: Scalars) -> None:
    grad_scale, gain1, gain2, *_ = scalars
    g = grad.float() * grad_scale
    _lerp(m, g, gain1)
    _lerp(v, g.square_(), gain2)


def _direction(p: Tensor, m: Tensor, v: Tensor, scalars: Scalars) -> Tensor:
    *_, eps, decay, _ = scalars
    return _add(m / v.sqrt().add_(eps), p, decay)


def _descend(p: Tensor, weight: Tensor | None, direction: Tensor, rate: Scalar) -> None:
    _add(p, direction, -rate)
    if weight is not None:
        weight.copy_(p)


def _norm(grad: Tensor, scalars: Scalars) -> Tensor:
    (scale,) = scalars
    if isinstance(scale, float) and scale == 1:
        return _sum_of_squares(grad.float())
    return _sum_of_squares(grad.float() * scale)


def _adamw(grad: Tensor, p: Tensor, weight: Tensor | None, m: Tensor, v: Tensor, scalars: Scalars) -> None:
    _advance(grad, m, v, scalars)
    _descend(p, weight, _direction(p, m, v, scalars), scalars[-1])


def _torch_fused_adamw(grad: Tensor, p: Tensor, weight: Tensor | None, m: Tensor, v: Tensor, scalars: Scalars) -> None:
    """AdamW through torch's fused CPU loop, which takes two calls in place of nine.

    The gradient is scaled here, since torch's `grad_scale` would overwrite `grad`.
    """
    grad_scale, gain1, gain2, eps, decay, lr = scalars
    g = grad.float() if grad_scale == 1 else grad.float() * grad_scale
    fused_adamw_(
        [p], [g], [m], [v], [], [_UNBIASED_STEP],
        lr=lr, beta1=1 - gain1, beta2=1 - gain2, weight_decay=decay, eps=eps, amsgrad=False, maximize=False,
    )  # fmt: skip
    if weight is not None:
        weight.copy_(p)


# Compiled, a loop that both sums and stores becomes two sweeps over memory. So there LAMB's first pass
# works on copies of the moments, which never reach memory, and its second pass advances the real ones.


def _lamb_moments(
    grad: Tensor, p: Tensor, weight: Tensor | None, m: Tensor, v: Tensor, scalars: Scalars
) -> tuple[Tensor, Tensor]:
    if isinstance(scalars, Tensor):
        m, v = m.clone(), v.clone()
    _advance(grad, m, v, scalars)
    weight_square = _sum_of_squares(p if weight is None else weight.float())
    direction_square = _sum_of_squares(_direction(p, m, v, scalars))
    return weight_square, direction_square


def _lamb_apply(
    grad: Tensor, p: Tensor, weight: Tensor | None, m: Tensor, v: Tensor, ratio: Tensor, scalars: Scalars
) -> None:
    if isinstance(scalars, Tensor):
        _advance(grad, m, v, scalars)
    _descend(p, weight, _direction(p, m, v, scalars), ratio * scalars[-1])


def _sgd(grad: Tensor, p: Tensor, weight: Tensor | None, velocity: Tensor | None, scalars: Scalars) -> None:
    grad_scale, momentum, decay, lr = scalars
    g = _add(grad.float() * grad_scale, p, decay)
    direction = g if velocity is None else velocity.mul_(momentum).add_(g)
    _descend(p, weight, direction, lr)


@functools.cache
def _compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(formula, fullgraph=True)


def _stretch(adam: Adam) -> float:
    return adam.correction1 / math.sqrt(adam.correction2)


@dataclass(frozen=True)
class _Tile:
    """A slice of a piece that a formula takes in one call."""

    name: str
    index: int
    """The place of its parameter among the rules."""
    rule: Rule
    compiled: bool
    grad: Tensor
    master: Tensor
    weight: Tensor | None
    moments: tuple[Tensor, ...]

    def apply(self, formula: Callable[..., Any], *tensors: Tensor | None, scalars: tuple[float, ...]) -> Any:
        if self.compiled:
            return _compiled(formula)(*tensors, upload(scalars, torch.float32, self.grad.device))
        return formula(*tensors, scalars)

    def rates(self, decay: float, lr: float) -> tuple[float, float]:
        """The weight decay and the learning rate of this tile's parameter."""
        own_decay = decay if self.rule.decays else 0.0
        return own_decay, lr * self.rule.lr_multiplier

    def scalars(self, adam: Adam) -> tuple[float, ...]:
        stretch = _stretch(adam)
        eps = adam.eps / math.sqrt(adam.correction2)
        decay, lr = self.rates(adam.decay / stretch, adam.lr * stretch)
        return adam.grad_scale, adam.gain1, adam.gain2, eps, decay, lr


def _tiles(piece: Piece, index: int, rule: Rule, compiled: bool, threads: int) -> Iterator[_Tile]:
    """Cuts a piece up. If `compiled`, its whole rows are one tile, and only the rest goes in eager tiles."""
    length = len(piece.grad)
    compiled_length = 0
    if compiled and length >= SMALLEST_COMPILED:
        compiled_length = length // ROW * ROW
        yield _tile(piece, index, rule, slice(0, compiled_length), compiled=True)
    size = CPU_TILE * threads if piece.grad.device.type == "cpu" else GPU_TILE
    for start in range(compiled_length, length, size):
        yield _tile(piece, index, rule, slice(start, start + size), compiled=False)


def _tile(piece: Piece, index: int, rule: Rule, elements: slice, compiled: bool) -> _Tile:
    def cut(tensor: Tensor) -> Tensor:
        if not compiled:
            return tensor[elements]
        rows = tensor[elements].view(-1, ROW).detach()
        mark_dynamic(rows, 0)
        return rows

    weight = None if piece.weight is None else cut(piece.weight)
    moments = tuple(map(cut, piece.moments.values()))
    return _Tile(piece.name, index, rule, compiled, cut(piece.grad), cut(piece.master), weight, moments)


class TorchPasses:
    def __init__(
        self,
        pieces: Sequence[Piece],
        rules: Mapping[str, Rule],
        device: torch.device,
        compiled: bool = False,
        threads: int = 1,
    ) -> None:
        """On a CPU, a tile is made large enough for that many `threads` to share."""
        index_of = {name: index for index, name in enumerate(rules)}
        self._tiles: list[_Tile] = []
        for piece in pieces:
            self._tiles += _tiles(piece, index_of[piece.name], rules[piece.name], compiled, threads)
        self._tensor_count = len(rules)
        self._tensor_of_tile = upload([tile.index for tile in self._tiles], torch.int64, device)
        # Each tile's sums go here at once. Small tensors kept between the tiles' temporaries would stop
        # the C allocator from reusing those, and cost as much memory as the gradients.
        self._sums = torch.zeros(2, len(self._tiles), dtype=torch.float64, device=device)
        self._slots = list(zip(self._sums[0].unbind(), self._sums[1].unbind(), strict=True))

    def _used(self, used: frozenset[str]) -> list[_Tile]:
        return [tile for tile in self._tiles if tile.name in used]

    def _by_tensor(self) -> Tensor:
        return self._sums.new_zeros(2, self._tensor_count).index_add_(1, self._tensor_of_tile, self._sums)

    def grad_norms(self, grad_scale: float) -> Tensor:
        for tile, (slot, _) in zip(self._tiles, self._slots, strict=True):
            slot.copy_(tile.apply(_norm, tile.grad, scalars=(grad_scale,)))
        return self._by_tensor()[0]

    def adamw(self, adam: Adam, used: frozenset[str]) -> None:
        for tile in self._used(used):
            formula = _torch_fused_adamw if tile.grad.is_cpu and not tile.compiled else _adamw
            tile.apply(formula, tile.grad, tile.master, tile.weight, *tile.moments, scalars=tile.scalars(adam))

    def lamb_moments(self, adam: Adam, used: frozenset[str], master_norm: bool) -> Tensor:
        self._sums.zero_()
        for tile, slots in zip(self._tiles, self._slots, strict=True):
            if tile.name in used:
                measured = None if master_norm else tile.weight
                sums = tile.apply(
                    _lamb_moments, tile.grad, tile.master, measured, *tile.moments, scalars=tile.scalars(adam)
                )
                for slot, value in zip(slots, sums, strict=True):
                    slot.copy_(value)
        squares = self._by_tensor()
        squares[1].mul_(_stretch(adam) ** 2)
        return squares

    def lamb_apply(self, adam: Adam, used: frozenset[str], ratios: Tensor) -> None:
        ratio_of = ratios.unbind()
        for tile in self._used(used):
            ratio = ratio_of[tile.index].detach()
            tile.apply(
                _lamb_apply, tile.grad, tile.master, tile.weight, *tile.moments, ratio, scalars=tile.scalars(adam)
            )

    def sgd(self, update: Update, momentum: float, decay: float) -> None:
        for tile in self._used(update.used):
            scalars = (update.grad_scale, momentum, *tile.rates(decay, update.lr))
            velocity = tile.moments[0] if momentum else None
            tile.apply(_sgd, tile.grad, tile.master, tile.weight, velocity, scalars=scalars)
