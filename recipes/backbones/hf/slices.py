"""Where to read a slice of a parameter that `transformers` made of stored tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from gacc.launcher.model.first_weights import WeightSource, made_once
from gacc.recipes.backbones.hf.traced import Call, Traced, aten, compute, original_of, source_of
from gacc.recipes.hub.stored import Joined, StoredTensor, grown
from gacc.recipes.hub.weights import with_mean_rows

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


@dataclass(frozen=True)
class Computed:
    """A `WeightSource` that makes its whole tensor for each slice, or once for the chunks of one, and keeps nothing."""

    make: Callable[[], Tensor]

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        values = made_once(self, lambda: self.make().reshape(-1))
        out.copy_(values[offset : offset + len(out)])


@dataclass(frozen=True)
class Rows:
    """A `WeightSource` for consecutive rows of a stored tensor, which start at its element `start`."""

    stored: StoredTensor
    start: int

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        self.stored.fill(name, self.start + offset, out)


def weight_source(tensor: Traced, shape: Sequence[int]) -> WeightSource:
    """The source of a parameter of this shape, which has more rows than `tensor` if tokens were added."""
    if tensor.shape == shape:
        parts = _stored_parts(tensor)
        if parts is not None:
            return Joined(tuple(parts))
        return _split_off(tensor) or Computed(lambda: compute(tensor))
    origin = source_of(tensor)
    if isinstance(origin, StoredTensor):
        return grown(origin, shape[0])
    return Computed(lambda: with_mean_rows(compute(tensor), shape[0]))


def _split_off(tensor: Traced) -> Rows | None:
    """The rows of a stored tensor that `tensor` is, as a query is of a fused matrix. None if it is anything else."""
    part = original_of(tensor)
    call = part.origin
    if not isinstance(call, Call) or call.op not in _SPLITS:
        return None
    whole = call.args[0]
    stored = source_of(whole)
    if not isinstance(stored, StoredTensor) or not part.like.is_contiguous():
        return None
    return Rows(stored, int(part.like.storage_offset()))


def _stored_parts(tensor: Traced) -> list[StoredTensor] | None:
    """The stored tensors whose elements, one after another, are those of `tensor`. None if there are no such."""
    origin = source_of(tensor)
    if isinstance(origin, StoredTensor):
        return [origin]
    inputs = _consecutive_inputs(tensor)
    if not inputs:
        return None
    parts = []
    for each in inputs:
        inner_parts = _stored_parts(each)
        if inner_parts is None:
            return None
        parts += inner_parts
    return parts


def _consecutive_inputs(tensor: Traced) -> list[Traced]:
    """The tensors that lie one after another in a tensor that was joined from them. Empty if it was not."""
    for op in aten.stack.default, aten.cat.default:
        inputs = _joined(tensor, op, dim=0)
        if inputs:
            return inputs
    # Experts: each kind of matrix is stacked, and then the kinds are joined within each expert.
    kinds = _joined(tensor, aten.cat.default, dim=1)
    stacks = [_joined(kind, aten.stack.default, dim=0) for kind in kinds]
    if not all(stacks):
        return []
    experts = zip(*stacks, strict=True)
    return list(chain.from_iterable(experts))


def _joined(tensor: Traced, op: object, dim: int) -> list[Traced]:
    """The tensors that `op` joined along `dim` to make this one. Empty if it was made another way."""
    call = source_of(tensor)
    if not isinstance(call, Call) or call.op is not op:
        return []
    inputs = call.args[0]
    joined_dim = call.args[1] if len(call.args) > 1 else 0
    if joined_dim != dim or not all(isinstance(each, Traced) for each in inputs):
        return []
    return list(inputs)
