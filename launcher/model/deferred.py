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
                    tensor.held = vars(tensor).pop("make")()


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
        return self

    def computed(self) -> Tensor:
        self.projection.compute()
        return self.held

    @classmethod
    @_disable_dynamo
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in cls.fusions and (result := cls.fusions[func](*args, **kwargs)) is not None:
            return result
        if name in ("register_hook", "retain_grad"):
            args[0].projection.is_hooked = True
        if name in _NEED_MEMORY:
            return func(args[0].computed(), *args[1:], **kwargs)
        if name not in _NEED_NO_VALUES and reads_values(func):
            tree_map_only(cls, cls.computed, (args, kwargs))  # Up here, stage 3 notices the read of the weight.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and (result := args[0]._by_rows(func, args[1:], kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)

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
    layer.weight.t()  # A read, so that stage 3 gathers the weight for this point of backward too.
    out: Deferred = _Defer.apply(x, (*(direct.sink_of(layer, each) for each in parameters), projection), *parameters)[0]
    return out
