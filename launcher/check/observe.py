"""What the engine did in an attempt, put together on rank 0."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gacc.launcher.assembly.job import Job
from gacc.launcher.check.reference import Tensors
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.mesh import STAGE
from gacc.launcher.engine.interface import local_part
from gacc.launcher.model import placements
from gacc.launcher.training.step import Attempt, Step
from gacc.ops.optimizers import Optimizer
from gacc.ops.placement import Placement
from gacc.ops.shard import Piece, Shard, Update


class Slice(NamedTuple):
    name: str
    offset: int
    """In the rank's part of the tensor."""
    values: Tensor
    placement: Placement | None

    def pairs(self, whole: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Views of the same elements here and in the whole, flattened tensor."""
        if self.placement is None:
            return [(self.values, whole[self.offset : self.offset + len(self.values)])]
        return self.placement.runs.pairs(self.values, self.offset, whole, 0)


@dataclass(frozen=True)
class State:
    weights: Tensors
    """The fp32 masters."""
    cut: set[str]
    """Tensors that lie in more than one shard."""
    stale: str | None
    """The first working weight, on any rank, that is not its master."""


@dataclass(frozen=True)
class Observed:
    attempt: Attempt
    update: Update | None
    gradients: Tensors
    """The gradients as the optimizer got them: times the loss scale."""
    state: State


def _copy(name: str, offset: int, values: Tensor, placement: Placement | None) -> Slice:
    return Slice(name, offset, values.detach().to("cpu", copy=True), placement)


def _of_piece(piece: Piece, values: Tensor) -> Slice:
    assert piece.spec is not None
    return _copy(piece.name, piece.local_offset, values, piece.spec.placement)


class _RecordingOptimizer:
    """An optimizer that keeps what it was given."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.moments = optimizer.moments
        self.update: Update | None = None
        self.gradients: list[Slice] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def step(self, shard: Shard, update: Update) -> None:
        self.update = update
        self.gradients = [_of_piece(piece, piece.grad) for piece in shard.pieces]
        self._optimizer.step(shard, update)


class Observer:
    """Runs steps and collects their tensors. Every rank makes the same calls, and only rank 0 gets tensors."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._world = job.world
        self._step = Step(job)
        self._recorder = _RecordingOptimizer(job.state.optimizer)
        job.state.optimizer = self._recorder
        self._in_first_copy = job.state.mesh.group(*STAGE).rank < job.state.engine.group.size

    def _collect(self, own: list[Slice]) -> Iterator[tuple[int, Slice]]:
        """Receives the parts on rank 0, one rank at a time, so that it never holds all the copies."""
        if self._world.rank:
            dist.send_object_list([own], dst=0, group=self._world.host, device=torch.device("cpu"))
            return
        for rank in range(self._world.size):
            box = [own]
            if rank:
                dist.recv_object_list(box, src=rank, group=self._world.host, device=torch.device("cpu"))
            yield from ((rank, part) for part in box[0])

    def _join(self, own: Iterable[Slice]) -> tuple[Tensors, set[str]]:
        """The whole tensors that the ranks' slices make, and the names of those that had several."""
        whole = {}
        if self._world.rank == 0:
            whole = {spec.name: torch.full((spec.numel,), torch.nan) for spec in reversed(self._job.tensors)}
        cut = set()
        for _, part in self._collect(list(own) if self._in_first_copy else []):
            for values, in_whole in part.pairs(whole[part.name]):
                in_whole.copy_(values)
            if part.offset or part.placement:
                cut.add(part.name)
        return whole, cut

    def state(self) -> State:
        shard = self._job.state.shard
        self._job.state.engine.wait()
        weights, cut = self._join(_of_piece(piece, piece.master) for piece in shard.pieces)
        named = self._job.root.model.named_parameters()
        placed = placements.of(self._job.root.model)
        working = [_copy(name, *local_part(p), placed.get(name)) for name, p in named if name in shard.rules]
        stale = []
        for rank, part in self._collect(working):
            if not all(_is_rounded_from(*pair) for pair in part.pairs(weights[part.name])):
                stale.append(f"{part.name} on rank {rank}")
        return State(weights, cut, stale[0] if stale else None)

    def attempt(self, micro_batches: Sequence[MicroBatch], done: int) -> Observed:
        self._recorder.update = None
        self._recorder.gradients = []
        attempt = self._step.run(micro_batches, done)
        gradients, _ = self._join(self._recorder.gradients)
        return Observed(attempt, self._recorder.update, gradients, self.state())


def _is_rounded_from(working: Tensor, master: Tensor) -> bool:
    """Whether working weights are their masters. A kernel may round to low precision either up or down."""
    if working.dtype == torch.float32:
        return torch.equal(working, master)
    info = torch.finfo(working.dtype)
    return torch.allclose(working, master.to(working.dtype), rtol=info.eps, atol=info.tiny * info.eps)
