"""One small class for each strategy slot. None needs a base class.

gacc train --config-dir examples/own_strategy +recipe=own_strategies
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.engine.interface import Engine, Setup
from gacc.launcher.report.records import Outcome, Plan, Row
from gacc.launcher.strategies.pipeline import Action
from gacc.ops.layout import TensorSpec
from gacc.ops.shard import Shard, Update


@dataclass
class SignMomentum:
    """An optimizer that steps by the sign of a running mean of the gradient."""

    beta: float = 0.9

    moments = ("mean",)

    def step(self, shard: Shard, update: Update) -> None:
        for piece in shard.pieces:
            if piece.name in update.used:
                mean = piece.moments["mean"].lerp_(piece.grad.float() * update.grad_scale, 1 - self.beta)
                piece.master.sub_(mean.sign(), alpha=update.lr * shard.rules[piece.name].lr_multiplier)


class InverseRoot:
    """A schedule."""

    def rate(self, peak: float, step: int, steps: int) -> float:
        return peak / math.sqrt(step + 1)


@dataclass
class OnlyDown:
    """A scaler that halves on overflow and never grows."""

    scale: float = 1024.0

    def update(self, overflow: bool) -> None:
        if overflow:
            self.scale = max(self.scale / 2, 1.0)


@dataclass
class FullFirst:
    """An accumulation that fills each micro-batch before it starts the next."""

    micro_batch: int = 16

    def split(self, samples: int, ranks: int) -> list[list[int]]:
        sizes = [min(self.micro_batch, samples - start) for start in range(0, samples, self.micro_batch)]
        return [sizes[rank::ranks] for rank in range(ranks)]


class ForwardsFirst:
    """A pipeline order: every forward, then every backward. It is used with pipeline.stages above 1."""

    def order(self, stage: int, stages: int, count: int) -> list[Action]:
        return [(kind, index) for kind in ("forward", "backward") for index in range(count)]


class LastLoss:
    """A logger that leaves the last loss in a file."""

    def open(self, plan: Plan) -> None:
        self.path = plan.folder / "last-loss.txt"

    def write(self, row: Row) -> None:
        if row["kind"] == "train":
            self.path.write_text(f"{row['loss']}\n")

    def close(self, outcome: Outcome | None) -> None:
        """There is nothing to release."""


class OneEach:
    """Buckets of one tensor."""

    def group(self, tensors: Sequence[TensorSpec], itemsize: int) -> list[list[TensorSpec]]:
        return [[tensor] for tensor in tensors]


@dataclass
class ShardIfLarge:
    """A sharding that picks its stage by the size of the model."""

    above: int = 100_000_000

    def build(self, setup: Setup) -> Engine:
        return FlatEngine(setup, stage=2 if sum(tensor.numel for tensor in setup.tensors) > self.above else 0)
