"""The step: one attempted update, from its micro-batches to the new weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from gacc.launcher.assembly.job import Job
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.engine.optional import BeginsUpdates, has_part
from gacc.launcher.io.trace import phase
from gacc.launcher.strategies.balancing import Balancing
from gacc.launcher.strategies.scaler import checked_scale
from gacc.launcher.training.guards.parameters import ParameterGuard
from gacc.launcher.training.statistics import Requests, StepStatistics, TermCount, Totals
from gacc.launcher.training.update_fields import UpdateFields
from gacc.ops.shard import Update

NO_REQUESTS = Requests()


@dataclass(frozen=True)
class Attempt:
    """What a step found and did."""

    totals: Totals
    grad_norm: float
    lr: float
    loss_scale: float
    applied: bool
    losses: dict[int, Tensor]
    """This rank's summed losses, by micro-batch."""
    fields: dict[str, float] = field(default_factory=dict)
    """More for the update's row, from the task and from its experts."""


class Step:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._statistics = StepStatistics(job.state.mesh, job.state.engine, job.state.shard, job.holders)
        self._begins_updates = job.state.engine if has_part(job.state.engine, BeginsUpdates) else None
        self._fields = UpdateFields(job)
        self.guard = ParameterGuard(job)

    def run(self, micro_batches: Sequence[MicroBatch], done: int, requests: Requests = NO_REQUESTS) -> Attempt:
        """Attempts the update that follows `done` applied ones. Every rank comes to the same decisions."""
        job = self._job
        state = job.state
        scale = checked_scale(state.scaler)
        lr = job.rate(done)

        if self._begins_updates is not None:
            self._begins_updates.begin_update(scale)
        count = TermCount(state.mesh, micro_batches)
        self._fields.add_to(micro_batches)
        losses = job.runner.train(micro_batches, count.weight(scale))
        with phase("reduce"):
            local = job.clip.before_reduce(scale)
            used = state.engine.finish()
        self.guard.check_gradients(scale)
        job.changes.absorb()
        totals, fields = self._total(count, losses, used, scale, local, requests)
        grad_norm, clipping = job.clip.after_reduce(totals.norm, totals.local)

        applied = totals.terms > 0 and not totals.overflow
        if applied:
            with phase("optimizer"), state.shard.updating() as shard:
                update = Update(state.progress.inherited_steps + done + 1, lr, clipping / scale, totals.used)
                state.optimizer.step(shard, update)
                if not getattr(state.optimizer, "writes_weights", False):
                    shard.write_weights()
            with phase("gather"):
                state.engine.publish()
            if state.ema is not None:
                state.ema.update()
        if totals.terms > 0:
            state.scaler.update(totals.overflow)
        return Attempt(totals, grad_norm, lr, scale, applied, losses, fields)

    def _total(
        self,
        count: TermCount,
        losses: dict[int, Tensor],
        used: set[str],
        scale: float,
        local: Tensor | None,
        requests: Requests,
    ) -> tuple[Totals, dict[str, float]]:
        """Sums the update's figures. Raises if the ranks ran other BatchNorm layers, or changed weights differently."""
        changes = self._job.changes
        batch_norm = self._job.root.statistics
        imbalance = changes.imbalance()
        mismatch = batch_norm.mismatch if batch_norm else None
        balancing = self._job.runner if isinstance(self._job.runner, Balancing) else None
        vectors = self._fields.sums(), None if balancing is None else balancing.to_sum()
        more = [vector for vector in vectors if vector is not None]
        with phase("norm"):
            totals = self._statistics.total(
                count, losses.values(), used, scale, local, requests, imbalance, mismatch, more
            )
        if batch_norm and totals.mismatched:
            raise batch_norm.explain_mismatch()
        changes.require_balance(*totals.imbalance)
        of_task = len(self._fields.summed_names)
        fields = dict(self._fields.figures(totals.more[:of_task], totals.terms))
        if balancing is None:
            return totals, fields
        figures = balancing.figures(totals.more[of_task:])
        return replace(totals, loss=totals.loss + figures.added_loss), fields | figures.fields
