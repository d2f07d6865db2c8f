"""Linear and Embedding whose backward writes weight gradients straight into their buckets.

Autograd would make a temporary as large as the weight and then add it. These functions return None for
the weight instead; its post-accumulate hook still fires, once, after the last use.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.ops.torch_private import has_hooks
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


def add_product(out: Tensor, fresh: bool, a: Tensor, b: Tensor) -> None:
    """Adds `a @ b` to `out`, or overwrites a fresh one, without rounding it to the inputs' precision on the way."""
    beta = 0 if fresh else 1
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=beta)
    elif out.dtype != torch.float32:
        (out.zero_() if fresh else out).add_(a @ b)
    elif out.is_cuda:
        torch.addmm(out, a, b, out_dtype=torch.float32, beta=beta, out=out)
    else:
        out.addmm_(a.float(), b.float(), beta=beta)


def write_product(sink: Sink, a: Tensor, b: Tensor) -> None:
    add_product(*sink.destination(), a, b)


def write_column_sums(sink: Sink, rows: Tensor) -> None:
    out, fresh = sink.destination()
    if fresh and out.dtype == torch.float32:
        torch.sum(rows, 0, dtype=torch.float32, out=out)
    else:
        (out.zero_() if fresh else out).add_(rows.sum(0, dtype=torch.float32))


def product_gradient(sink: Sink | None, a: Tensor, b: Tensor) -> Tensor | None:
    """The gradient `a @ b`: written to the sink if that is open, and else returned for autograd."""
    if sink is None or not sink.is_open():
        return a @ b
    write_product(sink, a, b)
    return None


def sum_gradient(sink: Sink | None, rows: Tensor) -> Tensor | None:
    """The gradient `rows.sum(0)`: written to the sink if that is open, and else returned for autograd."""
    if sink is None or not sink.is_open():
        return rows.sum(0)
    write_column_sums(sink, rows)
    return None


def project(rows: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """Computes `F.linear` into `out`. On a CPU a wide one goes by strips, which takes 10 to 30% less time."""
    if rows.is_cpu and len(weight) > 4 * STRIP:
        for start in range(0, len(weight), STRIP):
            strip = slice(start, start + STRIP)
            project(rows, weight[strip], None if bias is None else bias[strip], out[:, strip])
        return out
    return torch.mm(rows, weight.t(), out=out) if bias is None else torch.addmm(bias, rows, weight.t(), out=out)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with no graph. The result is no view, so a custom function may return it to be changed in place."""
    if weight.shape[0] > 4 * STRIP and x.is_cpu and x.dtype == torch.float32:
        out = x.new_empty(*x.shape[:-1], len(weight))
        project(x.reshape(-1, x.shape[-1]), weight, bias, out.view(-1, len(weight)))
        return out
    return F.linear(x, weight, bias).detach()


class Linears(torch.autograd.Function):
    """Linear layers on one input. After `sinks` come each layer's weight and bias, and `sinks` has one for each.

    The products add up the input's gradient, which autograd would do in passes of its own.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sinks: Sequence[Sink | None], *parameters: Any) -> tuple[Tensor, ...]:
        outputs = [linear(x, weight, bias) for weight, bias in zip(parameters[::2], parameters[1::2], strict=True)]
        Linears.save(ctx, x, sinks, parameters[::2])  # Last, since stage 3 keeps a weight whose first use is a view.
        return tuple(outputs)

    @staticmethod
    def save(ctx: Any, x: Tensor, sinks: Sequence[Sink | None], weights: Sequence[Tensor]) -> None:
        # Like torch's own layer, backward reads the memory that forward read, even if `.data` is assigned between.
        ctx.save_for_backward(x, *map(Tensor.detach, weights))
        ctx.set_materialize_grads(False)
        ctx.sinks, ctx.parameters = sinks, weights

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative must reach the parameters.
            weights = ctx.parameters
        needs_x, _, *needs = ctx.needs_input_grad
        rows, grad_x = x.reshape(-1, x.shape[-1]), None
        returned: list[Tensor | None] = [None] * len(needs)
        for at, weight, grad in zip(itertools.count(0, 2), weights, grads):
            if grad is None:
                continue
            grad = grad.reshape(-1, weight.shape[0])
            if needs_x:
                grad_x = grad.mm(weight) if grad_x is None else grad_x.addmm_(grad, weight)
            if needs[at]:
                returned[at] = product_gradient(ctx.sinks[at], grad.t(), rows)
            if needs[at + 1]:
                returned[at + 1] = sum_gradient(ctx.sinks[at + 1], grad)
        return None if grad_x is None else grad_x.view(x.shape), None, *returned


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
        self.sinks = sinks

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Copies and pickles as the ordinary forward, since a copy of the module has no bucket."""
        return functools.partial, (type(self.module).forward, self.module)

    def sink(self, tensor: Tensor | None) -> Sink | None:
        """The sink for a parameter's gradient, or None where autograd must see that gradient.

        Autograd must see it for a hooked or swapped weight, and under a transform or a compiler.
        """
        if tensor is None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return None
        is_hooked = tensor._backward_hooks or len(tensor._post_accumulate_grad_hooks or ()) > 1  # One is the engine's.
        if is_hooked or not tensor.requires_grad or torch._C._are_functorch_transforms_active():
            return None
        return self.sinks.get(id(tensor))


def sink_of(module: nn.Module, parameter: Tensor | None) -> Sink | None:
    """The sink for a parameter of `module`, if that writes its gradients directly."""
    writer = vars(module).get("forward")
    return writer.sink(parameter) if isinstance(writer, DirectForward) else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take `x`."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # The last takes the host far longer.
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class DirectLinear(DirectForward):
    module: nn.Linear

    @unwatched
    def __call__(self, input: Tensor, with_bias: bool = True) -> Tensor:
        weight, bias = self.module.weight, self.module.bias if with_bias else None
        sink = self.sink(weight)
        if sink is None or not is_dense(input) or compute_dtype(input) != (dtype := weight.dtype):
            return F.linear(input, weight, bias)
        x = input if input.dtype == dtype else input.to(dtype)
        out: Tensor = Linears.apply(x.contiguous(), (sink, self.sink(bias)), weight, bias)[0]
        return out


def linears(x: Tensor, layers: Sequence[nn.Linear]) -> Sequence[Tensor]:
    """Each layer's output for `x`, from one autograd node if they all write their gradients directly."""
    parameters = [(layer, parameter) for layer in layers if is_bare(layer) for parameter in (layer.weight, layer.bias)]
    sinks, dtype = [sink_of(*each) for each in parameters], compute_dtype(x)
    weights = [sink.parameter for sink in sinks[::2] if sink is not None and sink.parameter.dtype == dtype]
    if len(weights) < len(layers) or not is_dense(x):
        return [layer(x) for layer in layers]
    outs: Sequence[Tensor] = Linears.apply(x.to(dtype).contiguous(), sinks, *[each for _, each in parameters])
    return outs


def is_bare(layer: nn.Module) -> bool:
    """Whether a call of `layer` is a `DirectLinear` and nothing else, so that a fused layer may take its place."""
    return isinstance(vars(layer).get("forward"), DirectLinear) and not has_hooks(layer)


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
    for kind, direct in ((nn.Linear, DirectLinear), (nn.Embedding, _DirectEmbedding)):
        if isinstance(module, kind) and type(module).forward is kind.forward:
            module.forward = direct(module, sinks)  # type: ignore[method-assign]
