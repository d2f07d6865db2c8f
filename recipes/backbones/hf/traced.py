"""Tensors that hold no values, and record how to compute them from tensors that are read on demand.

A rank must load only its own slices of a model, and an export must hold only one tensor at a time. But `transformers`
renames, fuses, splits and ties a whole `state_dict()` at once as it loads or saves one. Given `Traced` tensors, that
code runs unchanged and in no memory, and leaves a record of how each result comes from the files.

Two plainer ways fall short. Meta tensors give each result's shape, but not the stored tensors that it is made of, and
cannot tell whether two tied tensors are equal. The library's conversion tables list steps that are Python code on
whole tensors, so a rank would read all of a layer's experts to get a slice of one.

This fails closed. An operation that changes a tensor in place, or whose result depends on values, raises
`Untraceable`, and the caller then uses real tensors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.checkpoint.lazy_state import LazyTensor
from gacc.ops.torch_private import TO_COPY, make_wrapper, mutates_arguments, tree_leaves, tree_map_only
from gacc.recipes.hub.stored import StoredTensor

aten = torch.ops.aten
_CPU = torch.device("cpu")
_NEEDS_VALUES = frozenset((torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape))
_COPIES = (aten.alias.default, aten.detach.default, aten.clone.default)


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

    @staticmethod
    def __new__(cls, like: Tensor, origin: Origin, output: int = 0) -> "Traced":
        self = make_wrapper(cls, like.shape, like.stride(), dtype=like.dtype, device=_CPU)
        self.like = like
        self.origin = origin
        self.output = output
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call = Call(op, args, kwargs or {})
        if op is aten.equal.default:  # `transformers` ties two stored tensors only if they are equal.
            return _equal(*args)
        if op.overloadpacket.__name__.endswith("_like"):  # It takes only the shape, and its result may be written to.
            stand_in = torch.empty_like(_like(args[0]), device="cpu")
            return op(stand_in, *args[1:], **call.kwargs)
        if mutates_arguments(op) or not _NEEDS_VALUES.isdisjoint(op.tags):
            raise Untraceable(f"transformers runs {op} on its weights")

        meta_args, meta_kwargs = tree_map_only(Tensor, _like, (call.args, dict(call.kwargs)))
        if "device" in meta_kwargs:
            meta_kwargs["device"] = "meta"
        results = op(*meta_args, **meta_kwargs)
        if isinstance(results, Tensor):
            return Traced(results, call)
        return type(results)(Traced(like, call, index) for index, like in enumerate(results))


def _like(tensor: Tensor) -> Tensor:
    return tensor.like if isinstance(tensor, Traced) else tensor.to("meta")


def _equal(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, Traced) and isinstance(second, Traced):
        first_source = source_of(first)
        second_source = source_of(second)
        if isinstance(first_source, StoredTensor) and isinstance(second_source, StoredTensor):
            return first_source.equals(second_source)  # This reads a chunk at a time.
    return torch.equal(_values(first), _values(second))


def _values(tensor: Tensor) -> Tensor:
    return compute(tensor) if isinstance(tensor, Traced) else tensor


def source_of(tensor: Traced) -> Origin:
    """A tensor's origin, looking past the calls that only copy it or cast it to fp32."""
    return original_of(tensor).origin


def original_of(tensor: Traced) -> Traced:
    """The tensor that this one is a copy or an fp32 cast of. If it is neither, itself."""
    origin = tensor.origin
    if not isinstance(origin, Call):
        return tensor
    casts_to_fp32 = origin.op is TO_COPY and tensor.dtype == torch.float32
    if origin.op in _COPIES or casts_to_fp32:
        return original_of(origin.args[0])
    return tensor


def ancestry(tensor: Traced) -> Iterator[Origin]:
    """Every call and leaf that a tensor depends on."""
    yield tensor.origin
    if isinstance(tensor.origin, Call):
        for each in tensor.origin.inputs():
            yield from ancestry(each)


def compute(tensor: Traced, cache: dict[int, list[Tensor]] | None = None) -> Tensor:
    """A traced tensor's values.

    `cache` keeps each step's results for the next call, which first drops those that it does not need. So a fused
    tensor is read once for all the parts that it is split into.
    """
    if cache is not None:
        needed = {id(origin) for origin in ancestry(tensor)}
        for key in cache.keys() - needed:
            del cache[key]
    return _evaluate(tensor, cache)


def _evaluate(tensor: Traced, cache: dict[int, list[Tensor]] | None) -> Tensor:
    origin = tensor.origin
    if cache is not None and id(origin) in cache:
        return cache[id(origin)][tensor.output]
    if isinstance(origin, Call):
        args, kwargs = tree_map_only(Traced, partial(_evaluate, cache=cache), (origin.args, dict(origin.kwargs)))
        outputs: list[Tensor] = tree_leaves(origin.op(*args, **kwargs))
    else:
        outputs = [origin.load().contiguous()]
    if cache is not None:
        cache[id(origin)] = outputs
    return outputs[tensor.output]
