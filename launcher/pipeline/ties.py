"""Weights that several stages hold, such as an embedding and its tied head."""

from collections.abc import Mapping, Sequence
from typing import Any

from gacc.launcher.distributed.mesh import Mesh
from gacc.launcher.engine.interface import Engine
from gacc.launcher.errors import InputError
from gacc.ops.shard import Piece


class TiedAcrossStages:
    """An engine whose `finish` also sums each shared weight's gradient over the stages that hold it.

    Such a weight has a bucket of its own, so the ranks of one pipeline own the same piece of it. They then
    make the same update, and the copies stay bit-identical.
    """

    def __init__(self, engine: Engine, mesh: Mesh, holders: Mapping[str, tuple[int, ...]]) -> None:
        self._engine = engine
        shared = {name: ranks for name, ranks in holders.items() if len(ranks) > 1}
        groups = {ranks: mesh.among(ranks) for ranks in shared.values()}
        pieces = [piece for piece in engine.pieces if piece.name in shared]
        pieces.sort(key=lambda piece: piece.name)  # Every stage sums them in one order.
        self._sums = [(groups[shared[piece.name]], piece.grad) for piece in pieces]
        _require_same_slices(mesh, shared, pieces)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def finish(self) -> set[str]:
        used = self._engine.finish()
        for group, gradient in self._sums:
            group.all_reduce(gradient).wait()
        return used


def _require_same_slices(mesh: Mesh, shared: Mapping[str, tuple[int, ...]], pieces: Sequence[Piece]) -> None:
    """Raises unless, in each pipeline, the stages that hold a shared weight own the same slice of it."""
    slices_by_rank = mesh.world.gather({piece.name: (piece.offset, len(piece.grad)) for piece in pieces})
    for name, pipeline_ranks in shared.items():
        for pipeline in mesh.partition("pipeline"):
            slices = {slices_by_rank[pipeline[pipeline_rank]].get(name) for pipeline_rank in pipeline_ranks}
            if len(slices) > 1:
                raise InputError(
                    f"{name} is shared by pipeline stages, so bucket._target_ must leave it alone in a bucket."
                )
