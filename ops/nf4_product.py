"""Products with an NF4 matrix. Forward and backward each dequantise it, and neither keeps the result."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gacc.ops import nf4, products


class Product(torch.autograd.Function):
    """`F.linear` of rows and a frozen weight of their dtype."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: nf4.Weight, run: nf4.Pass) -> Tensor:
        ctx.weight = weight
        ctx.run = run
        ctx.calls_no_backward = True  # The engine takes any other node that keeps a function for a checkpoint.
        return products.keep(rows, lambda: rows.mm(weight.values(run).t()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Product.apply(grad, ctx.weight.t(), ctx.run), None, None


class Reusing(threading.local):
    """A reference `Pass` for products, whose result is good only until its next call.

    A GPU's allocator hands each product the memory of the one before. A CPU's heap would leave a gap for nearly every
    matrix, and so grow by more than NF4 saves. There the products share one buffer.
    """

    def __init__(self, fill: Callable[[Tensor, Tensor, Tensor], Tensor] = nf4.dequantise_into) -> None:
        self._fill = fill
        self._buffer: Tensor | None = None

    def __call__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if not codes.is_cpu or torch.is_grad_enabled():  # The graph of a second derivative keeps the result.
            return self._fill(codes, scales, codes.new_empty(len(codes), nf4.BLOCK, dtype=dtype))
        size = len(codes) * nf4.BLOCK * dtype.itemsize
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None
            with torch.inference_mode(False):  # A later product may write to it outside that mode.
                self._buffer = torch.empty(size, dtype=torch.uint8, device=codes.device)
        return self._fill(codes, scales, self._buffer[:size].view(dtype).view(-1, nf4.BLOCK))


# In a compiled block the product is one op. Given the dequantising apart, the compiler would merge that of backward
# with that of forward, and keep every weight of the model in floats.


@torch.library.custom_op("gacc::nf4_product", mutates_args=())
def compiled_product(
    rows: Tensor, codes: Tensor, scales: Tensor, shape: list[int], is_transposed: bool, uses_kernel: bool
) -> Tensor:
    weight = nf4.Weight(codes, scales, tuple(shape), rows.dtype, is_transposed)
    return rows.mm(weight.values(kernel() if uses_kernel else nf4.dequantise).t())


@compiled_product.register_fake
def _shape_of_product(
    rows: Tensor, codes: Tensor, scales: Tensor, shape: list[int], is_transposed: bool, uses_kernel: bool
) -> Tensor:
    return rows.new_empty(rows.shape[0], shape[1] if is_transposed else shape[0])


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, *ctx.settings = inputs
    ctx.save_for_backward(codes, scales)


def _compiled_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    shape, is_transposed, uses_kernel = ctx.settings
    return compiled_product(grad, codes, scales, shape, not is_transposed, uses_kernel), None, None, None, None, None


compiled_product.register_autograd(_compiled_backward, setup_context=_keep_for_backward)


def kernel() -> nf4.Pass:
    """The Triton kernel. Its module is imported at its first use, since that imports Triton."""
    from gacc.ops.kernels.nf4 import dequantise

    return dequantise
