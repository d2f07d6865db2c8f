"""What the ranks must agree on in an update: two small all-reduces and one read by the host."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.launcher.data.loader import MicroBatch, raise_fault
from gacc.launcher.distributed.mesh import DATA, STAGE, TOKENS, Mesh
from gacc.launcher.engine.interface import Engine
from gacc.launcher.engine.lockstep import DIFFERENT_BLOCKS
from gacc.launcher.errors import GaccError
from gacc.ops.shard import Shard, upload


class Requests(NamedTuple):
    """What one rank wants after this update. If any rank does, all do it."""

    stop: bool = False
    save: bool = False


@dataclass(frozen=True)
class Totals:
    terms: int
    tokens: int
    loss: float
    norm: float
    squares: dict[str, float]
    """Each parameter's squared gradient norm."""
    used: frozenset[str]
    local: float
    """The sum of what `Clip.before_reduce` returned."""
    requests: Requests
    imbalance: tuple[float, float] = (0.0, 0.0)
    """The sums of what `WeightChanges.imbalance` returned."""
    mismatched: bool = False
    """Whether the ranks ran different BatchNorm layers."""
    more: Sequence[float] = ()
    """The sums of the further figures that `total` was given."""

    @property
    def overflow(self) -> bool:
        return self.terms > 0 and not (math.isfinite(self.norm) and math.isfinite(self.loss))


class TermCount:
    """An update's loss terms, tokens and ranks with a bad sample. The sums travel during the first forward."""

    def __init__(self, mesh: Mesh, micro_batches: Sequence[MicroBatch]) -> None:
        self.fault = micro_batches[0].fault if micro_batches else None  # All of an update's have the same.
        terms = sum(each.terms for each in micro_batches)
        tokens = sum(each.tokens for each in micro_batches)
        self._counts = upload([terms, tokens, bool(self.fault)], torch.float64, mesh.world.device)
        self._pending = mesh.group(*DATA).all_reduce(self._counts)

    def get(self) -> Tensor:
        self._pending.wait()
        return self._counts

    def weight(self, scale: float) -> Callable[[], Tensor]:
        """The factor on every summed loss before backward, scale / terms: the one normalisation."""

        @functools.cache
        def factor() -> Tensor:
            terms = self.get()[0]
            return (scale / terms.clamp(min=1)).float()

        return factor


class StepStatistics:
    def __init__(self, mesh: Mesh, engine: Engine, shard: Shard, holders: Mapping[str, Sequence[int]]) -> None:
        """`holders` has the pipeline ranks that hold each parameter. In the norm, all its copies count as one."""
        copies = mesh.size(*STAGE) // engine.group.size
        self._everyone = mesh.group(*mesh.axes)
        self._world = mesh.world
        self._engine = engine
        self._pipeline = mesh.group("pipeline")
        self._counts_losses = mesh.index(*TOKENS) == 0  # The ranks that share samples all have their whole loss.
        self._shard = shard
        self._names = list(shard.rules)
        stages_holding = [len(holders[name]) if name in holders else 1 for name in self._names]
        shares = [1 / (copies * stages) for stages in stages_holding]
        self._shares = upload(shares, torch.float64, shard.device)

    def total(
        self,
        count: TermCount,
        losses: Iterable[Tensor],
        used: Collection[str],
        scale: float,
        local: Tensor | None,
        requests: Requests,
        imbalance: Tensor | None = None,
        mismatch: Tensor | None = None,
        more: Sequence[Tensor] = (),
    ) -> Totals:
        """Takes the gradient norm and sums the update's figures over the ranks, with its only host sync."""
        squares = self._shard.passes.grad_norms(1 / scale) * self._shares
        used_flags = [name in used for name in self._names]
        paths = [0] * self._pipeline.size
        paths[self._pipeline.rank] = self._engine.path
        own_losses = losses if self._counts_losses else []
        vector = pack(squares, used_flags, requests, paths, own_losses, local, imbalance, mismatch)
        if more:
            vector = torch.cat([*more, vector])
        self._everyone.all_reduce(vector).wait()
        numbers = read(torch.cat([vector, count.get()]))
        start = sum(map(len, more))
        return replace(self._unpack(numbers[start:], count.fault), more=numbers[:start])

    def _unpack(self, numbers: list[float], own_fault: str | None) -> Totals:
        """Reads the sums of what `pack` made, followed by those of `TermCount`."""
        remaining = iter(numbers)

        def take(length: int) -> list[float]:
            return list(itertools.islice(remaining, length))

        difference, spread, mismatches = take(3)
        squares = take(len(self._names))
        used_flags = take(len(self._names))
        paths = take(self._pipeline.size)
        squared_paths = take(self._pipeline.size)
        stops, saves, loss_sum, local_sum = take(4)
        terms, tokens, faults = take(3)

        if faults:
            raise_fault(self._world.gather(own_fault))
        self._require_same_paths(paths, squared_paths)
        return Totals(
            terms=round(terms),
            tokens=round(tokens),
            loss=loss_sum / terms if terms else math.nan,
            norm=math.sqrt(sum(squares)),
            squares=dict(zip(self._names, squares, strict=True)),
            used=frozenset(itertools.compress(self._names, used_flags)),
            local=local_sum,
            requests=Requests(stops > 0, saves > 0),
            imbalance=(difference, spread),
            mismatched=mismatches > 0,
        )

    def _require_same_paths(self, sums: Sequence[float], sums_of_squares: Sequence[float]) -> None:
        """Raises unless the ranks of each pipeline stage ran the same blocks.

        The square of the sum of n numbers is n times the sum of their squares only if they are all equal.
        """
        ranks = self._everyone.size // self._pipeline.size
        for total, of_squares in zip(sums, sums_of_squares, strict=True):
            if round(total) ** 2 != round(of_squares) * ranks:
                raise GaccError(DIFFERENT_BLOCKS)


def pack(
    squares: Tensor,
    used: Iterable[bool],
    requests: Requests,
    paths: Sequence[int],
    losses: Iterable[Tensor],
    local: Tensor | None,
    imbalance: Tensor | None = None,
    mismatch: Tensor | None = None,
) -> Tensor:
    """The float64 vector that all the ranks sum at the end of an update. `StepStatistics._unpack` has its order."""
    # All that comes from the host goes in one copy, with three zeros that stand in for a missing tensor.
    squared_paths = [path**2 for path in paths]
    uploaded = upload([0, 0, 0, *used, *paths, *squared_paths, *requests], torch.float64, squares.device)
    from_host = uploaded[3:]
    imbalance = uploaded[:2] if imbalance is None else imbalance
    mismatch = uploaded[2:3] if mismatch is None else mismatch.double().view(1)
    zero = squares.new_zeros(())
    loss = torch.stack([zero.float(), *losses]).sum(dtype=torch.float64)
    local = zero if local is None else local
    return torch.cat([imbalance, mismatch, squares, from_host, torch.stack([loss, local])])


def read(vector: Tensor) -> list[float]:
    """The one place where the host waits for the device in an update."""
    return vector.tolist()
