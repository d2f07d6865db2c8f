"""What the ranks must agree on in an update: two small all-reduces and one read by the host."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.launcher.data.loader import MicroBatch, raise_fault
from gacc.launcher.distributed.mesh import DATA, Mesh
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

    @property
    def overflow(self) -> bool:
        return self.terms > 0 and not (math.isfinite(self.norm) and math.isfinite(self.loss))


class TermCount:
    """An update's loss terms, tokens and ranks with a bad sample. The sums travel during the first forward."""

    def __init__(self, mesh: Mesh, micro_batches: Sequence[MicroBatch]) -> None:
        self.fault = next((each.fault for each in micro_batches), None)
        own = [sum(each.terms for each in micro_batches), sum(each.tokens for each in micro_batches), bool(self.fault)]
        self._counts = upload(own, torch.float64, mesh.world.device)
        self._pending = mesh.group(*DATA).all_reduce(self._counts)

    def get(self) -> Tensor:
        self._pending.wait()
        return self._counts

    def weight(self, scale: float) -> Callable[[], Tensor]:
        """The factor on every summed loss before backward, scale / terms: the one normalisation."""
        return functools.cache(lambda: (scale / self.get()[0].clamp(min=1)).float())


class StepStatistics:
    def __init__(self, mesh: Mesh, engine: Engine, shard: Shard, holders: Mapping[str, Sequence[int]]) -> None:
        """Takes the pipeline stages that hold each parameter. In the norm, all its copies count as one."""
        copies = mesh.size(*DATA) // engine.group.size
        self._everyone = mesh.group(*mesh.axes)
        self._world, self._engine = mesh.world, engine
        self._pipeline = mesh.group("pipeline")
        self._shard = shard
        self._names = list(shard.rules)
        shares = [1 / (copies * len(holders.get(name, [0]))) for name in self._names]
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
    ) -> Totals:
        """Takes the gradient norm and sums the update's figures over the ranks, with its only host sync."""
        size = len(self._names)
        squares = self._shard.passes.grad_norms(1 / scale) * self._shares
        stages, stage = self._pipeline.size, self._pipeline.rank
        paths = [self._engine.path if index == stage else 0 for index in range(stages)]
        vector = pack(
            squares, [name in used for name in self._names], requests, paths, losses, local, imbalance, mismatch
        )
        self._everyone.all_reduce(vector).wait()
        difference, spread, mismatches, *rest = read(torch.cat([vector, count.get()]))
        *values, stops, saves, loss_sum, local_sum, terms, tokens, faults = rest
        if faults:
            raise_fault(self._world.gather(count.fault))
        values, sums = values[: 2 * size], list(map(round, values[2 * size :]))
        for total, of_squares in zip(sums[:stages], sums[stages:], strict=True):
            if total**2 != of_squares * self._everyone.size // stages:  # Equal only if all of a stage's paths are.
                raise GaccError(DIFFERENT_BLOCKS)
        return Totals(
            terms=round(terms),
            tokens=round(tokens),
            loss=loss_sum / terms if terms else math.nan,
            norm=math.sqrt(sum(values[:size])),
            squares=dict(zip(self._names, values[:size], strict=True)),
            used=frozenset(name for name, flag in zip(self._names, values[size:], strict=True) if flag),
            local=local_sum,
            requests=Requests(stops > 0, saves > 0),
            imbalance=(difference, spread),
            mismatched=mismatches > 0,
        )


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
    """The float64 vector that all the ranks sum at the end of an update."""
    numbers = upload([0, 0, 0, *used, *paths, *(path**2 for path in paths), *requests], torch.float64, squares.device)
    imbalance = numbers[:2] if imbalance is None else imbalance
    mismatch = numbers[2:3] if mismatch is None else mismatch.double().view(1)
    zero = squares.new_zeros(())
    loss = torch.stack([zero.float(), *losses]).sum(dtype=torch.float64)
    return torch.cat([imbalance, mismatch, squares, numbers[3:], torch.stack([loss, zero if local is None else local])])


def read(vector: Tensor) -> list[float]:
    return vector.tolist()
