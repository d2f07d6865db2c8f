"""Optimizers over a shard. With g the gradient times `grad_scale`, and t the number of the update:

m = b1*m + (1-b1)*g            v = b2*v + (1-b2)*g*g
u = (m / (1-b1^t)) / (sqrt(v / (1-b2^t)) + eps) + decay*p
AdamW: p -= lr*u               LAMB: p -= lr * |p|/|u| * u
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, Protocol, TypeGuard

import torch
from torch import Tensor

from gacc.ops import muon
from gacc.ops.layout import TensorSpec, matches
from gacc.ops.shard import Adam, Backend, Piece, Rule, Shard, Update
from gacc.ops.whole import Ranks, WholeTensors


class Optimizer(Protocol):
    """An update rule, which changes each piece's `master`.

    gacc then copies masters to the working weights, unless the class says `writes_weights = True`.
    The two protocols below have its optional methods.
    """

    @property
    def moments(self) -> tuple[str, ...]:
        """Names of the fp32 vectors to keep beside each piece. They start at 0."""

    def step(self, shard: Shard, update: Update) -> None:
        """Applies one update to the shard. It is called on every rank, and only when the gradients are finite."""


class ChoosesMoments(Protocol):
    def moments_of(self, tensor: TensorSpec) -> Sequence[str]:
        """Those of `moments` that this parameter keeps."""


class NeedsWholeTensors(Protocol):
    def whole_cost(self, tensor: TensorSpec) -> float | None:
        """The relative cost of the work on a parameter that `shard.whole` is to give whole. None for any other."""


# Not `isinstance`: from Python 3.12 on, that misses the methods that a wrapper passes on through `__getattr__`.


def _chooses_moments(optimizer: object) -> TypeGuard[ChoosesMoments]:
    return hasattr(optimizer, "moments_of")


def _needs_whole_tensors(optimizer: object) -> TypeGuard[NeedsWholeTensors]:
    return hasattr(optimizer, "whole_cost")


def moments_of(optimizer: Optimizer, tensor: TensorSpec) -> Sequence[str]:
    if _chooses_moments(optimizer):
        return optimizer.moments_of(tensor)
    return optimizer.moments


def whole_costs(optimizer: Optimizer, tensors: Iterable[TensorSpec]) -> dict[TensorSpec, float]:
    """The tensors that an optimizer needs whole, with their costs."""
    if not _needs_whole_tensors(optimizer):
        return {}
    costs = {tensor: optimizer.whole_cost(tensor) for tensor in tensors}
    return {tensor: cost for tensor, cost in costs.items() if cost is not None}


def make_shard(
    optimizer: Optimizer,
    pieces: Sequence[Piece],
    tensors: Sequence[TensorSpec],
    rules: Mapping[str, Rule],
    backend: Backend,
    device: torch.device,
    sum_across: Callable[[Tensor], object] = lambda vector: None,
    ranks: Ranks | None = None,
) -> Shard:
    """The shard that `optimizer` steps. With no `ranks`, each piece is a whole tensor."""
    if ranks is None:
        ranks = Ranks.alone(pieces)
    whole = WholeTensors(whole_costs(optimizer, tensors), pieces, ranks, device)
    moments = {tensor.name: moments_of(optimizer, tensor) for tensor in tensors}
    return Shard(pieces, rules, moments, backend, device, sum_across, whole)


@dataclass
class AdamW:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    moments: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    writes_weights = True

    def step(self, shard: Shard, update: Update) -> None:
        shard.passes.adamw(self.scalars(update), update.used)

    def scalars(self, update: Update) -> Adam:
        beta1, beta2 = self.betas
        return Adam(
            grad_scale=update.grad_scale,
            gain1=1.0 - beta1,
            gain2=1.0 - beta2,
            correction1=1 / (1 - beta1**update.step),
            correction2=1 / (1 - beta2**update.step),
            eps=float(self.eps),
            decay=float(self.weight_decay),
            lr=update.lr,
        )


@dataclass
class Lamb(AdamW):
    """LAMB: AdamW with each tensor's step scaled by its trust ratio, |p|/|u|.

    Shards cut through tensors, so one all-reduce between the two passes completes every norm.
    """

    eps: float = 1e-6
    always_adapt: bool = True
    master_param_norm: bool = True

    def step(self, shard: Shard, update: Update) -> None:
        adam = self.scalars(update)
        squares = shard.passes.lamb_moments(adam, update.used, self.master_param_norm)
        shard.sum_across(squares)
        weight_norms, direction_norms = squares.sqrt()
        adapts = (weight_norms > 0) & (direction_norms > 0)
        if not self.always_adapt:
            adapts &= shard.decays & (self.weight_decay != 0)
        ratios = torch.where(adapts, weight_norms / direction_norms, 1.0)
        shard.passes.lamb_apply(adam, update.used, ratios.float())


@dataclass
class Muon(AdamW):
    """Muon for the matrices in the blocks, each expert's among them, and AdamW for all else.

    The momentum stays in pieces. Only the direction is made whole, on one owner, to be orthogonalised.
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    ns_steps: int = 5
    ns_dtype: Literal["auto", "bf16", "fp32"] = "auto"
    adamw: Sequence[str] = ()
    """Patterns of the names of such matrices that AdamW takes all the same."""

    moments = (*AdamW.moments, muon.MOMENTUM)

    def whole_cost(self, tensor: TensorSpec) -> int | None:
        if not tensor.in_block or len(tensor.shape) != (3 if tensor.stacked else 2):
            return None
        if any(matches(tensor.name, pattern) for pattern in self.adamw):
            return None
        return muon.cost(tensor.shape)

    def moments_of(self, tensor: TensorSpec) -> tuple[str, ...]:
        return AdamW.moments if self.whole_cost(tensor) is None else (muon.MOMENTUM,)

    def iteration_dtype(self, matrices: Iterable[TensorSpec]) -> torch.dtype:
        """The dtype in which directions travel and are orthogonalised."""
        if self.ns_dtype == "bf16":
            return torch.bfloat16
        if self.ns_dtype == "auto" and any(tensor.dtype != torch.float32 for tensor in matrices):
            return torch.bfloat16
        return torch.float32

    def step(self, shard: Shard, update: Update) -> None:
        assert shard.whole is not None
        shard.passes.adamw(self.scalars(update), update.used - shard.whole.names)
        self.step_matrices(shard.whole, shard.rules, update)

    def step_matrices(self, whole: WholeTensors, rules: Mapping[str, Rule], update: Update) -> None:
        whole.map(
            update.used,
            self.iteration_dtype(whole.tensors),
            partial(muon.advance, whole.link, update.grad_scale, float(self.momentum)),
            partial(muon.orthogonalise, steps=self.ns_steps),
            partial(muon.descend, whole.link, rules, update.lr, float(self.weight_decay)),
        )


@dataclass
class Sgd:
    """`torch.optim.SGD`, without dampening or Nesterov momentum."""

    momentum: float = 0.0
    weight_decay: float = 0.0

    writes_weights = True

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def step(self, shard: Shard, update: Update) -> None:
        shard.passes.sgd(update, float(self.momentum), float(self.weight_decay))
