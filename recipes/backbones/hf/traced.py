"""Tensors that hold no values, and record how to compute them from tensors that are read on demand.

`transformers` renames, fuses and splits a whole `state_dict()` at once as it loads or saves one. Given these, its own
code says how each result comes from the files, and each can then be computed alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gacc.launcher.checkpoint.lazy_state import LazyTensor
from gacc.recipes.hub.stored import StoredTensor

aten = torch.ops.aten
_CPU = torch.device("cpu")


class Untraceable(BaseException):
    """Raised for an operation that needs values. It is no `Exception`, since `transformers` would swallow that."""


@dataclass(frozen=True, eq=False)
class Call:
    """An operation, some of whose arguments are traced."""

    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def inputs(self) -> list["Traced"]:
        return [each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Traced)]


Leaf = StoredTensor | LazyTensor
Origin = Leaf | Call


class Traced(Tensor):
    """A CPU tensor in all but its values."""

    like: Tensor
    """A meta tensor of the same shape, strides and dtype."""
    origin: Origin
    output: int
    """Which of its call's results it is."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, origin: Origin, output: int = 0) -> "Traced":
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=_CPU)
        self.like, self.origin, self.output = like, origin, output
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call = Call(op, args, kwargs or {})
        if op is aten.equal.default:  # Ties are decided by it.
            return _equal(*args)
        if op.overloadpacket.__name__.endswith("_like"):  # It takes only the shape, for a tensor that may be written.
            return op(torch.empty_like(_like(args[0]), device="cpu"), *args[1:], **call.kwargs)
        if op._schema.is_mutable or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            raise Untraceable(f"transformers runs {op} on its weights")
        likes, options = tree_map_only(Tensor, _like, (call.args, dict(call.kwargs)))
        results = op(*likes, **options | ({"device": "meta"} if "device" in options else {}))
        if isinstance(results, Tensor):
            return Traced(results, call)
        return type(results)(Traced(like, call, index) for index, like in enumerate(results))


def _like(tensor: Tensor) -> Tensor:
    return tensor.like if isinstance(tensor, Traced) else tensor.to("meta")


def _equal(*pair: Tensor) -> bool:
    first, second = (source_of(each) if isinstance(each, Traced) else None for each in pair)
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor):
        return first.equals(second)
    return torch.equal(*tree_map_only(Traced, compute, pair))


def source_of(tensor: Traced) -> Origin:
    """A tensor's origin, looking past the calls that leave its values as an fp32 copy would have them."""
    origin = tensor.origin
    if isinstance(origin, Call) and (
        origin.op in (aten.alias.default, aten.detach.default, aten.clone.default)
        or (origin.op is aten._to_copy.default and tensor.dtype == torch.float32)
    ):
        return source_of(origin.args[0])
    return origin


def ancestry(tensor: Traced) -> Iterator[Origin]:
    """Every call and leaf that a tensor depends on."""
    yield tensor.origin
    for each in tensor.origin.inputs() if isinstance(tensor.origin, Call) else ():
        yield from ancestry(each)


def compute(tensor: Traced, results: dict[int, list[Tensor]] | None = None) -> Tensor:
    """A traced tensor's values.

    `results` keeps the steps for the next call, which drops those that it does not need. So a fused tensor is read
    once for all the parts that it is split into.
    """
    kept = {} if results is None else results
    for key in kept.keys() - map(id, ancestry(tensor)):
        del kept[key]

    def value(each: Traced) -> Tensor:
        origin = each.origin
        if (outputs := kept.get(id(origin))) is None:
            if isinstance(origin, Call):
                args, kwargs = tree_map_only(Traced, value, (origin.args, dict(origin.kwargs)))
                outputs = tree_leaves(origin.op(*args, **kwargs))
            else:
                outputs = [origin.load().contiguous()]
            if results is not None:
                kept[id(origin)] = outputs
        return outputs[each.output]

    return value(tensor)
