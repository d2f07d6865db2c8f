"""Linear and Embedding whose backward writes weight gradients straight into their buckets.

Autograd would make a temporary as large as the weight and then add it. These functions return None for
the weight instead; its post-accumulate hook still fires, once, after the last use.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.ops.unwatched import unwatched

STRIP = 1024
"""Output columns of a wide projection that a CPU takes at once."""


class Sink(Protocol):
    """Where one parameter's gradient goes."""

    @property
    def parameter(self) -> Tensor: ...

    def is_open(self) -> bool:
        """Whether the gradient may be written directly, which is only in the engine's own backward.

        It is False in any other, such as `torch.autograd.grad` inside a loss.
        """

    def destination(self) -> tuple[Tensor, bool]:
        """The place to write, and whether it is fresh: then it holds garbage, to be overwritten."""


def write(sink: Sink, gradient: Tensor) -> None:
    out, fresh = sink.destination()
    if fresh and not gradient.is_sparse:
        out.copy_(gradient)
    else:
        (out.zero_() if fresh else out).add_(gradient)


def write_product(sink: Sink, a: Tensor, b: Tensor) -> None:
    """Adds `a @ b` to the sink's gradient, without rounding it to the inputs' precision on the way."""
    out, fresh = sink.destination()
    beta = 0 if fresh else 1
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=beta)
    elif out.dtype != torch.float32:
        (out.zero_() if fresh else out).add_(a @ b)
    elif out.is_cuda:
        torch.addmm(out, a, b, out_dtype=torch.float32, beta=beta, out=out)
    else:
        out.addmm_(a.float(), b.float(), beta=beta)


def write_column_sums(sink: Sink, rows: Tensor) -> None:
    out, fresh = sink.destination()
    if fresh and out.dtype == torch.float32:
        torch.sum(rows, 0, dtype=torch.float32, out=out)
    else:
        (out.zero_() if fresh else out).add_(rows.sum(0, dtype=torch.float32))


def project(rows: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """Computes `F.linear` into `out`. On a CPU a wide one goes by strips, which takes 10 to 30% less time."""
    if rows.is_cpu and len(weight) > 4 * STRIP:
        for start in range(0, len(weight), STRIP):
            strip = slice(start, start + STRIP)
            project(rows, weight[strip], None if bias is None else bias[strip], out[:, strip])
        return out
    return torch.mm(rows, weight.t(), out=out) if bias is None else torch.addmm(bias, rows, weight.t(), out=out)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, weight_sink: Sink, bias_sink: Sink | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sinks = weight_sink, bias_sink
        if x.is_cpu and x.dtype == torch.float32:
            return project(x, weight, bias, x.new_empty(len(x), len(weight)))
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        weight_sink, bias_sink = ctx.sinks
        direct = weight_sink.is_open()
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        grad_weight = grad_bias = None
        if direct:
            write_product(weight_sink, grad.t(), x)
        else:
            grad_weight = grad.t() @ x
        if direct and bias_sink is not None:
            write_column_sums(bias_sink, grad)
        elif ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_x, grad_weight, grad_bias, None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, sink: Sink) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.sink = weight.shape, padding, sink
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        if ctx.padding is not None:
            grad = grad.masked_fill((ids == ctx.padding)[:, None], 0)
        if not ctx.sink.is_open():
            return None, grad.new_zeros(ctx.shape).index_add(0, ids, grad), None, None
        out, fresh = ctx.sink.destination()
        (out.zero_() if fresh else out).index_add_(0, ids, grad.to(out.dtype))
        return None, None, None, None


class DirectForward:
    """A replacement for one module's `forward`, whose backward writes weight gradients to their sinks."""

    def __init__(self, module: nn.Module, sinks: Mapping[int, Sink]) -> None:
        self.module = module
        self._sinks = sinks

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Copies and pickles as the ordinary forward, since a copy of the module has no bucket."""
        return functools.partial, (type(self.module).forward, self.module)

    def sink(self, tensor: Tensor | None) -> Sink | None:
        """The sink for a parameter's gradient, or None where autograd must see that gradient.

        Autograd must see it for a hooked or swapped weight, and under a transform or a compiler.
        """
        if tensor is None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return None
        if tensor._backward_hooks or not tensor.requires_grad or torch._C._are_functorch_transforms_active():
            return None
        return self._sinks.get(id(tensor))


def sink_of(module: nn.Module, parameter: Tensor | None) -> Sink | None:
    """The sink for a parameter of `module`, if that writes its gradients directly."""
    writer = vars(module).get("forward")
    return writer.sink(parameter) if isinstance(writer, DirectForward) else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take `x`."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class _DirectLinear(DirectForward):
    module: nn.Linear

    @unwatched
    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        sink = self.sink(weight)
        if sink is None or not is_dense(input) or compute_dtype(input) != weight.dtype:
            return F.linear(input, weight, bias)
        # Reshaped out here: autograd forbids in-place changes to a view made inside a custom function.
        rows = input.reshape(-1, input.shape[-1]).to(weight.dtype)
        out: Tensor = _Linear.apply(rows, weight, bias, sink, self.sink(bias))
        return out.view(*input.shape[:-1], out.shape[-1])


class _DirectEmbedding(DirectForward):
    module: nn.Embedding

    @unwatched
    def __call__(self, input: Tensor) -> Tensor:
        module = self.module
        sink = self.sink(module.weight)
        if sink is None or not is_dense(input) or module.max_norm is not None or module.scale_grad_by_freq:
            return nn.Embedding.forward(module, input)
        out: Tensor = _Embedding.apply(input.reshape(-1), module.weight, module.padding_idx, sink)
        return out.view(*input.shape, out.shape[-1])


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and x.numel() > 0


def install(module: nn.Module, sinks: Mapping[int, Sink]) -> None:
    """Makes a plain Linear or Embedding write its gradients to `sinks`, which is keyed by the parameter's `id`."""
    if "forward" in vars(module):
        return
    for kind, direct in ((nn.Linear, _DirectLinear), (nn.Embedding, _DirectEmbedding)):
        if isinstance(module, kind) and type(module).forward is kind.forward:
            module.forward = direct(module, sinks)  # type: ignore[method-assign]
