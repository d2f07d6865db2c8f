"""The balancing loss of a mixture of experts over a whole update, and the loads of its experts.

The loss's gradient needs the assignments of all the update's tokens before any backward. So each micro-batch but a
rank's first is routed with no graph. The first runs with one, the ranks sum their counts in one small all-reduce, and
the update goes on as usual. With no balancing loss there is neither a second forward nor that all-reduce.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.mesh import TOKENS, Mesh
from gacc.launcher.io.trace import phase
from gacc.launcher.model import blocks, routing
from gacc.launcher.model.root import Root
from gacc.launcher.model.routing import Balance, Routed
from gacc.launcher.strategies.runner import Inner, call_root
from gacc.launcher.task import Mixture, has_method

log = logging.getLogger(__name__)


class ExpertFigures(NamedTuple):
    """What an update's row says of the experts."""

    fields: dict[str, float]
    added_loss: float
    """The balancing loss times its weight."""


class _Tally:
    """This rank's sums over an update, in vectors that the ranks can sum."""

    def __init__(self, mixture: Mixture, device: torch.device) -> None:
        self._experts = mixture.experts
        self.loads = torch.zeros(mixture.layers, mixture.experts, dtype=torch.float64, device=device)
        self.sums = torch.zeros(2 * mixture.experts + 2, dtype=torch.float64, device=device)
        """The parts of a `Balance`, and then the update's loss terms."""

    @property
    def balance(self) -> Balance:
        assignments, probabilities = self.sums[:-2].view(2, self._experts)
        return Balance(assignments, probabilities, self.sums[-2])

    @property
    def terms(self) -> Tensor:
        return self.sums[-1]

    def add_loads(self, recorded: Sequence[Routed]) -> None:
        for routed in recorded:
            for layer, load in routed.loads.items():
                self.loads[layer, : len(load)] += load

    def add_balance(self, balance: Balance | None) -> None:
        if balance is not None:
            for total, part in zip(self.balance, balance, strict=True):
                total.add_(part.detach())


class _WithBalancing(torch.autograd.Function):
    """Passes a forward's output on. Its backward also starts that of the routers' probabilities.

    So the balancing loss needs no value in forward, and an early pipeline stage has it though it returns no loss.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, probabilities: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        ctx.calls_no_backward = True  # The engine takes any other node that keeps a function for a checkpoint.
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.gradient(), None


class Balancing:
    """The runner of a mixture of experts, around that of the rank or of its pipeline stage."""

    def __init__(self, root: Root, inner: Inner, mesh: Mesh, mixture: Callable[[], Mixture | None]) -> None:
        """`mixture` is asked at each update, since the trial forward may yet find that there is no balancing loss."""
        self._root = root
        self._inner = inner
        self._mixture = mixture
        self._everyone = mesh.group(*mesh.axes)
        self._token_rank = mesh.index(*TOKENS)
        self._counts_terms = mesh.index("pipeline", *TOKENS) == 0
        self._tally = _Tally(self.mixture, root.device)
        self._has_warned = False

    @property
    def mixture(self) -> Mixture:
        mixture = self._mixture()
        assert mixture is not None
        return mixture

    def train(self, micro_batches: Sequence[MicroBatch], weight: Callable[[], Tensor]) -> dict[int, Tensor]:
        balancing_weight = self.mixture.balancing_weight
        tally = _Tally(self.mixture, self._root.device)
        self._tally = tally
        is_summed = not balancing_weight

        def sum_counts() -> None:
            nonlocal is_summed
            if is_summed:
                return
            is_summed = True
            if self._counts_terms:
                tally.terms.add_(sum(each.terms for each in micro_batches))
            self._everyone.all_reduce(tally.sums).wait()

        def gradient() -> Tensor:
            return (tally.balance.slopes() * tally.terms * weight() * balancing_weight).float()

        def forward(micro_batch: MicroBatch, hidden: Tensor | None) -> Any:
            if balancing_weight:
                self._seed(micro_batch)
            with routing.recording() as recorded:
                output = call_root(self._root, micro_batch, "loss", hidden)
            if micro_batch.filler:
                return output
            tally.add_loads(recorded)
            balance = routing.balance_of(recorded)
            if balance is None:
                return output
            if not is_summed:
                tally.add_balance(balance)
            return _WithBalancing.apply(output, balance.probabilities, gradient)

        if balancing_weight:
            self._route(micro_batches[1:], tally)
        if micro_batches[0].batch is None:
            sum_counts()
        return self._inner.train(micro_batches, weight, forward, sum_counts if balancing_weight else None)

    @torch.no_grad()
    def _route(self, micro_batches: Sequence[MicroBatch], tally: _Tally) -> None:
        """Counts the assignments of those micro-batches."""
        owner = self._root.task if self._root.stage is None else self._root.stage
        method = "run_routers" if has_method(owner, "run_routers") else "loss"
        with phase("route"), blocks.undisturbed(self._root.model):
            for micro_batch in micro_batches:
                if micro_batch.batch is None:
                    continue
                self._seed(micro_batch)
                with routing.recording() as recorded:
                    self._inner.call(micro_batch, method)
                if not micro_batch.filler:
                    tally.add_balance(routing.balance_of(recorded))

    def _seed(self, micro_batch: MicroBatch) -> None:
        """Makes both forwards of a micro-batch draw the same numbers, where those are not keyed."""
        seed_generators(order.seed_of(*micro_batch.seeds[:1], 1 + self._token_rank), self._root.device)

    def to_sum(self) -> Tensor:
        """This rank's part of the vector that `figures` takes, for the last update."""
        balance = self._tally.balance
        own = torch.stack([balance.loss().double(), balance.rows, self._tally.terms]) / self._everyone.size
        return torch.cat([own, self._tally.loads.view(-1)])

    def figures(self, sums: Sequence[float]) -> ExpertFigures:
        mixture = self.mixture
        loss, rows, terms, *loads = sums
        if terms and not rows and not self._has_warned:
            self._has_warned = True
            log.warning(
                "gacc adds no balancing loss, since the task's `loss` calls the model itself. "
                "For that of the whole update, call `self.backbone.outputs(model, batch)`."
            )
        fields = {"balancing_loss": loss} if rows else {}
        layers = [loads[start : start + mixture.experts] for start in range(0, len(loads), mixture.experts)]
        fullest = [max(layer) * len(layer) / sum(layer) for layer in layers if any(layer)]
        if fullest:
            fields["expert_load"] = max(fullest)
        return ExpertFigures(fields, mixture.balancing_weight * loss)

    def evaluate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        return self._inner.evaluate(micro_batch)

    def evaluate_together(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        return self._inner.evaluate_together(micro_batches)

    def call(self, micro_batch: MicroBatch, method: str) -> Any:
        with routing.recording():  # One micro-batch has no balancing loss of its own.
            return self._inner.call(micro_batch, method)
