"""Where to read a slice of a parameter that `transformers` made of stored tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gacc.launcher.model.first_weights import WeightSource
from gacc.recipes.backbones.hf.traced import Call, Traced, aten, compute, source_of
from gacc.recipes.hub.stored import Joined, StoredTensor, grown


@dataclass(frozen=True)
class Computed:
    """A `WeightSource` that makes its whole tensor for each slice, and keeps nothing."""

    make: Callable[[], Tensor]

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        out.copy_(self.make().reshape(-1)[offset : offset + len(out)])


def weight_source(tensor: Traced, shape: Sequence[int]) -> WeightSource:
    """The source of a parameter of this shape, which has more rows than `tensor` if tokens were added."""
    if tensor.shape == shape:
        parts = _parts([tensor])
        return Computed(lambda: compute(tensor)) if parts is None else Joined(tuple(parts))
    if isinstance(stored := source_of(tensor), StoredTensor):
        return grown(stored, shape[0])
    return Computed(lambda: _grown(compute(tensor), shape[0]))


def _grown(table: Tensor, rows: int) -> Tensor:
    return torch.cat([table, table.mean(0).expand(rows - len(table), *table.shape[1:])])


def _parts(tensors: Sequence[Traced]) -> list[StoredTensor] | None:
    """The stored tensors whose elements, one after another, are those of `tensors`. None if there are no such."""
    parts = []
    for tensor in tensors:
        if isinstance(origin := source_of(tensor), StoredTensor):
            parts.append(origin)
        elif (pieces := _pieces(tensor)) is not None and (found := _parts(pieces)) is not None:
            parts += found
        else:
            return None
    return parts


def _pieces(tensor: Traced) -> list[Traced] | None:
    """The tensors that lie one after another in a tensor that was joined from them."""
    if rows := _joined(tensor, aten.stack.default, 0) or _joined(tensor, aten.cat.default, 0):
        return rows
    # Experts: each kind of matrix is stacked, and then the kinds are joined within each expert.
    stacks = [_joined(each, aten.stack.default, 0) for each in _joined(tensor, aten.cat.default, 1)]
    return [each for expert in zip(*stacks, strict=True) for each in expert] if stacks and all(stacks) else None


def _joined(tensor: Traced, op: object, dim: int) -> list[Traced]:
    """The tensors that `op` joined along `dim` to make this one. Empty if it was made another way."""
    origin = source_of(tensor)
    if not isinstance(origin, Call) or origin.op is not op or (*origin.args, 0)[1] != dim:
        return []
    return list(origin.args[0]) if all(isinstance(each, Traced) for each in origin.args[0]) else []
