"""One attempted update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from gacc.launcher.engine.interface import Engine
from gacc.launcher.profile import phase
from gacc.launcher.samples import MicroBatch
from gacc.launcher.strategies.clipping import Clip
from gacc.launcher.strategies.runner import Runner
from gacc.launcher.strategies.scaler import Scaler, checked_scale
from gacc.launcher.tally import Tally, Totals, Wishes
from gacc.ops.optimizers import Optimizer
from gacc.ops.shard import Shard, Update

NO_WISHES = Wishes()


@dataclass(frozen=True)
class Attempt:
    totals: Totals
    grad_norm: float
    lr: float
    loss_scale: float
    applied: bool
    losses: dict[int, Tensor]
    """This rank's, by micro-batch."""


@dataclass
class Loop:
    runner: Runner
    engine: Engine
    tally: Tally
    clip: Clip
    scaler: Scaler
    optimizer: Optimizer
    shard: Shard
    rate: Callable[[int], float]
    inherited_steps: int = 0

    def step(self, micro_batches: Sequence[MicroBatch], done: int, wishes: Wishes = NO_WISHES) -> Attempt:
        """`done` is the number of updates applied so far. Every rank comes to the same decisions."""
        scale, lr = checked_scale(self.scaler), self.rate(done)

        count = self.tally.count(micro_batches)
        losses = self.runner.train(micro_batches, count.weight(scale))
        with phase("reduce"):
            local = self.clip.before_reduce(scale)
            used = self.engine.finish()
        with phase("norm"):
            totals = self.tally.total(count, losses.values(), used, scale, local, wishes)
        grad_norm, clipping = self.clip.after_reduce(totals.norm, totals.local)

        applied = totals.terms > 0 and not totals.overflow
        if applied:
            with phase("optimizer"):
                update = Update(self.inherited_steps + done + 1, lr, clipping / scale, totals.used)
                self.optimizer.step(self.shard, update)
                if not getattr(self.optimizer, "writes_weights", False):
                    self.shard.write_weights()
            with phase("gather"):
                self.engine.publish()
        if totals.terms > 0:
            self.scaler.update(totals.overflow)
        return Attempt(totals, grad_norm, lr, scale, applied, losses)
