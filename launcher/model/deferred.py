"""A linear layer's output that is computed only when something needs its values.

It is an ordinary node of autograd's graph. Only its memory is put off, so no use of it gets a wrong value or loses a
gradient. Reshaping, slicing or widening its rows needs no values, and gives another such tensor.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from gacc.launcher.model.metadata import reads_values
from gacc.ops import direct

aten = torch.ops.aten
Rows = np.ndarray[Any, np.dtype[np.int64]]

_KEEP_ORDER = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.clone.default,
    aten._to_copy.default,
}
_NEED_NO_VALUES = {"view", "reshape", "flatten", "contiguous", "float", "to", "__getitem__"}
"""Methods that may come down to those ops and slices."""
_NEED_MEMORY = {
    "numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__",
    "__repr__", "__format__",
}  # fmt: skip


@dataclass(eq=False)
class Projection:
    """One call of a layer, and the deferred tensors that come of it."""

    layer: nn.Linear
    hidden: Tensor
    """The layer's input, as rows."""
    tensors: list["weakref.ref[Deferred]"] = field(default_factory=list)
    is_computed: bool = False
    is_hooked: bool = False
    """Whether something waits for the gradient of one of the tensors."""

    def compute(self) -> None:
        """Gives values to all the tensors that are left, so that a change in place reaches only the right ones."""
        if not self.is_computed:
            self.is_computed = True
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.hidden.device.type, enabled=False):
                for tensor in [each for reference in self.tensors if (each := reference()) is not None]:
                    tensor.hold(vars(tensor).pop("make")())


class Deferred(Tensor):
    fusions: ClassVar[dict[Any, Callable[..., Tensor | None]]] = {}
    """For a torch function, one that may give its result without the values."""

    projection: Projection
    rows: Rows
    """For each row, the row of `projection.hidden` that it comes from."""
    like: Tensor
    """The same shape and strides, on the meta device."""
    make: Callable[[], Tensor]
    held: Tensor

    @staticmethod
    def __new__(cls, projection: Projection, like: Tensor, rows: Rows, make: Callable[[], Tensor]) -> "Deferred":
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=projection.hidden.device
        )
        self.projection, self.like, self.rows, self.make = projection, like, rows, make
        projection.tensors.append(weakref.ref(self))
        torch._C._set_throw_on_mutable_data_ptr(self)  # Code that takes the memory directly would read address 0.
        return self

    @property
    def computed(self) -> Tensor:
        self.projection.compute()
        return self.held

    def hold(self, values: Tensor) -> None:
        """Takes its values, and their memory and strides, for compiled kernels and other code that reads those."""
        self.held = values
        if type(values) is Tensor:  # `gacc plan` has fake ones.
            place = values.untyped_storage(), values.storage_offset(), values.shape, values.stride()
            with (
                torch._C.DisableTorchFunction(),
                torch._C._DisableTorchDispatch(),
                torch.no_grad(),
                torch._C._AutoDispatchBelowAutograd(),
                torch.autograd.grad_mode._unsafe_preserve_version_counter(self),
            ):
                self.set_(*place)

    # Through these two, `torch.compile` computes the values before it runs a graph on them.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], _: None, shape: object, strides: object) -> "Deferred":
        values: Any = inner["computed"]
        self = Deferred(Projection(values, values, is_computed=True), values, values, values)
        self.hold(values)
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and (result := cls._answer(func, args, kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    @_disable_dynamo
    def _answer(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Computes the values if a call needs them. Returns the call's result, or None to leave it to torch."""
        name = getattr(func, "__name__", "")
        if func in cls.fusions and (result := cls.fusions[func](*args, **kwargs)) is not None:
            return result
        if name in ("register_hook", "retain_grad") or func == Tensor.grad_fn.__get__:  # type: ignore[union-attr]
            args[0].projection.is_hooked = True
        if name in _NEED_MEMORY:
            return func(args[0].computed, *args[1:], **kwargs)
        # Without gradients, as inside a custom function, a reshape makes a break in the graph that no fusion may cross.
        if reads_values(func) and not (name in _NEED_NO_VALUES and torch.is_grad_enabled()):
            tree_map_only(cls, _values, (args, kwargs))
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            args[0].hold(args[1].detach())
        return None

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and (result := args[0]._by_rows(func, args[1:], kwargs)) is not None:
            return result
        result = func(*tree_map_only(cls, _values, args), **tree_map_only(cls, _values, kwargs))
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            args[0].hold(result)
        return result

    def _by_rows(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Deferred | None":
        """The result of an op that only rearranges or widens whole rows."""
        if self.projection.is_computed or not (func in _KEEP_ORDER or func is aten.slice.Tensor):
            return None
        with torch._C._DisableTorchDispatch():
            like = func(self.like, *args, **{key: value for key, value in kwargs.items() if key != "device"})
        stays = kwargs.get("device", self.device) == self.device and like.dtype in (self.dtype, torch.float32)
        if not stays or like.shape[-1:] != self.shape[-1:]:
            return None
        rows = self.rows
        if func is aten.slice.Tensor and like.shape != self.shape:
            dim, *span = args
            rows = rows[(slice(None),) * (dim % like.dim()) + (slice(*[*span, None][:3]),)]
        return Deferred(self.projection, like, rows.reshape(like.shape[:-1]), lambda: func(self.held, *args, **kwargs))


def _values(tensor: Deferred) -> Tensor:
    return tensor.computed


class _Defer(direct.Linears):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sinks: Any, *parameters: Any) -> tuple[Tensor, ...]:
        *own, projection = sinks
        weight, bias = parameters
        direct.Linears.save(ctx, x, own, [weight])
        shape, dtype = (*x.shape[:-1], len(weight)), x.dtype
        with torch._C._DisableTorchDispatch():  # `gacc plan` would count its bytes.
            like = torch.empty(shape, dtype=dtype, device="meta")
        rows = np.arange(len(projection.hidden)).reshape(x.shape[:-1])
        return (Deferred(projection, like, rows, lambda: direct.linear(x, weight, bias)),)


def defer(x: Tensor, layer: nn.Linear) -> Deferred:
    """`layer(x)`, for a contiguous `x` of the weight's dtype."""
    projection, parameters = Projection(layer, x.view(-1, x.shape[-1])), (layer.weight, layer.bias)
    layer.weight.t()  # Stage 3 keeps a weight that has been viewed, so it is there whenever the values are computed.
    out: Deferred = _Defer.apply(x, (*(direct.sink_of(layer, each) for each in parameters), projection), *parameters)[0]
    return out
