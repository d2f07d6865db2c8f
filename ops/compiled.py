"""Direct gradient writes from inside a compiled block.

A compiled graph cannot choose between writing a gradient and returning it. So it treats each Linear's parameters as
constants, and its backward calls an op that writes their gradients. The op's result is the gradient of a token, which
an eager node made from the block's parameters. That node runs after the block's backward, and returns whatever could
not be written, as in a `torch.autograd.grad` inside a loss. It also makes the parameters' hooks fire.
"""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.ops import direct

_layers: "weakref.WeakValueDictionary[int, CompiledLinear]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class CompiledLinear(direct.DirectLinear):
    """A Linear in a compiled block. It writes from the graph while it has a token."""

    def __init__(self, module: nn.Module, sinks: Mapping[int, direct.Sink]) -> None:
        super().__init__(module, sinks)
        _layers[number := next(_numbers)] = self
        self.number = torch.tensor([number], device="cpu")
        """A tensor, so that it is an input of the graph, which all the blocks then share."""
        self.token: Tensor | None = None
        self.unwritten: dict[tuple[int, int], Tensor] = {}
        """Gradients by the `id` of their parameter, and autograd's id of the backward that they are for."""

    def trace(self, input: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        has_graph = self.token is not None and torch.is_grad_enabled()
        if not (has_graph and direct.is_dense(input) and direct.compute_dtype(input) == weight.dtype):
            return F.linear(input, weight, bias)
        constants = weight.detach(), None if bias is None else bias.detach()
        rows = input.to(weight.dtype).reshape(-1, input.shape[-1])
        out: Tensor = _Linear.apply(rows, *constants, self.token, self.number)
        return out.view(*input.shape[:-1], out.shape[-1])

    def parameters(self) -> list[Tensor]:
        return [each for each in (self.module.weight, self.module.bias) if each is not None]

    def write(self, grad: Tensor, rows: Tensor) -> None:
        weight, *bias = self.parameters()
        found = [direct.product_gradient(self.sinks[id(weight)], grad.t(), rows)]
        found += [direct.sum_gradient(self.sinks[id(each)], grad) for each in bias]
        for parameter, gradient in zip((weight, *bias), found, strict=True):
            if gradient is not None:
                key = id(parameter), torch._C._current_graph_task_id()
                self.unwritten[key] = gradient + self.unwritten[key] if key in self.unwritten else gradient


def _write_gradients(grad: Tensor, rows: Tensor, number: Tensor, unique: Tensor) -> Tensor:
    _layers[number.tolist()[0]].write(grad, rows)
    return torch.zeros_like(unique) if torch.is_anomaly_enabled() else torch.empty_like(unique)  # Nothing reads it.


# `torch.library.custom_op` would wrap each call in more Python than the write itself runs.
_OP = "gacc::write_gradients"
torch.library.define(
    _OP, "(Tensor grad, Tensor rows, Tensor number, Tensor unique) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)
torch.library.impl(_OP, "default", _write_gradients)
torch.library.register_fake(_OP, lambda grad, rows, number, unique: torch.empty_like(unique))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor, number: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, number)
        return F.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, number = ctx.saved_tensors
        # The compiler merges calls with equal arguments, which would lose a write. It never merges two of `empty`.
        unique = torch.empty(1, dtype=torch.float32, device=grad.device)
        return grad @ weight, None, None, torch.ops.gacc.write_gradients(grad, rows, number, unique), None


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[CompiledLinear], *parameters: Tensor) -> Tensor:
        ctx.layers = layers
        return parameters[0].new_empty(1, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        task = torch._C._current_graph_task_id()
        return None, *(each.unwritten.pop((id(p), task), None) for each in ctx.layers for p in each.parameters())


def forward(module: Any, input: Tensor) -> Tensor:
    """A Linear's method in a compiled block. Under this name it pickles as the ordinary one."""
    layer = module.compiled_linear  # In a copy of the module, that is the ordinary forward.
    out: Tensor = (
        layer.trace(input) if torch.compiler.is_compiling() and type(layer) is CompiledLinear else layer(input)
    )
    return out


def install(module: nn.Module, sinks: Mapping[int, direct.Sink]) -> None:
    """Makes a plain Linear of a compiled block write its gradients to `sinks`."""
    if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward and "forward" not in vars(module):
        # The compiler would tell blocks apart by any other object that they call, and make a graph for each.
        vars(module).update(compiled_linear=CompiledLinear(module, sinks), forward=types.MethodType(forward, module))


def _with_token(call: Callable[..., Any], layers: Sequence[CompiledLinear], /, *args: Any, **kwargs: Any) -> Any:
    ready = [each for each in layers if all(each.sink(p) is not None for p in each.parameters())]
    token = _Token.apply(ready, *(p for each in ready for p in each.parameters())) if ready else None
    for each in ready:
        each.token = token
        if torch._C._current_graph_task_id() < 0:  # Drops what a backward that did not reach the token has left.
            each.unwritten.clear()
    try:
        return call(*args, **kwargs)
    finally:
        for each in ready:
            each.token = None


class CompiledForward:
    """A block's `forward`, compiled. The layers that have had `install` by its first call write directly."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._call = torch.compile(block.forward)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Copies and pickles as the ordinary forward, so that a copy of the block runs on its own weights."""
        return functools.partial, (type(self._block).forward, self._block)

    @functools.cached_property
    def _layers(self) -> list[CompiledLinear]:
        found = (vars(module).get("compiled_linear") for module in self._block.modules())
        return [layer for layer in found if isinstance(layer, CompiledLinear)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _with_token(self._call, self._layers, *args, **kwargs)


def compile_block(block: nn.Module) -> Callable[..., Any]:
    return CompiledForward(block)
