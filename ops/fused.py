"""Fused layers, which the shipped tasks use and any task may. Each equals the plain torch ops beside it.

Under `torch.compile` the plain ops run, and the compiler fuses them itself.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.ops import direct, host_copies, lora, projected_loss, token_rows
from gacc.ops import dropout as _dropout
from gacc.ops import rms_norm as _rms_norm
from gacc.ops import rotary as _rotary
from gacc.ops import swiglu as _swiglu
from gacc.ops.dropout import Mask
from gacc.ops.unwatched import unwatched

Mode = Literal["plain", "reference", "kernels"]
"""How the layers run: as unfused torch ops, as the fused layers in torch ops, or as Triton kernels."""

WIDEST_NORM = 8192

_mode: Mode = "reference"


def use(mode: Mode) -> None:
    """Sets how the fused layers run in this process. The launcher sets it from `ops.fused` and `ops.backend`."""
    global _mode
    _mode = mode


def is_on() -> bool:
    """Whether the layers are fused in this process."""
    return _mode != "plain"


@contextlib.contextmanager
def using(mode: Mode) -> Iterator[None]:
    before = _mode
    use(mode)
    try:
        yield
    finally:
        use(before)


def _dropout_pass(x: Tensor) -> _dropout.Pass:
    if _uses_kernels(x):
        from gacc.ops.kernels.dropout import run

        return run
    return _dropout.REFERENCE


def dropout(x: Tensor, mask: Mask, residual: Tensor | None = None) -> Tensor:
    """`x` under a keyed mask, plus `residual` if there is one. Fused, no mask is kept for backward."""
    if not _fuses(x) or (residual is not None and residual.shape != x.shape):
        return _dropout.plain(x, mask, residual)
    out: Tensor = _dropout.Dropout.apply(x, mask, residual, _dropout_pass(x))
    return out


def dropout_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, mask: Mask, causal: bool, scale: float | None
) -> Tensor:
    """`F.scaled_dot_product_attention` with its weights under a keyed mask. Keys and values may have fewer heads.

    Like torch's unfused attention it works in fp32, and keeps every weight for backward.
    """
    dtype = direct.compute_dtype(query)
    query, key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value))

    def product(a: Tensor, b: Tensor) -> Tensor:
        if min(a.dim(), b.dim()) < 4 or a.size(-3) <= b.size(-3):
            return a @ b
        rows = a.unflatten(-3, (b.size(-3), -1))
        return torch.unflatten(rows.flatten(-3, -2) @ b, -2, rows.shape[-3:-1]).flatten(-4, -3)

    with torch.autocast(query.device.type, enabled=False):
        scores = product(query * (query.size(-1) ** -0.5 if scale is None else scale), key.mT)
        if causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
        if visible is None:
            weights = scores.softmax(-1)
        else:  # A query that sees no key gets zeros.
            bias = torch.where(visible, 0.0, -torch.inf) if visible.dtype == torch.bool else visible
            weights = torch._safe_softmax(scores + bias, -1)
        return product(dropout(weights, mask), value).to(dtype)


def add_norm(
    branch: Tensor, residual: Tensor | None, norm: nn.LayerNorm, mask: Mask | None = None
) -> tuple[Tensor, Tensor]:
    """`branch + residual`, and its norm over the last dimension. Fused, the norm has the dtype of `branch`.

    With `mask`, the branch is dropped first. With no residual the sum is the branch: go on with that one, and backward
    adds its gradient in the norm's own pass.
    """
    fused = _mode != "plain" and not torch.compiler.is_compiling()
    if fused and _mode == "kernels" and _fits_norm(branch, residual, norm, mask):
        from gacc.ops.kernels.add_norm import AddNorm

        both: tuple[Tensor, Tensor] = AddNorm.apply(branch, residual, norm.weight, norm.bias, norm.eps, mask)
        return both
    total = dropout(branch, mask, residual) if mask is not None else branch if residual is None else branch + residual
    normed: Tensor = norm(total)
    return total, normed.to(branch.dtype) if fused else normed


def _fits_norm(branch: Tensor, residual: Tensor | None, norm: nn.LayerNorm, mask: Mask | None) -> bool:
    adds = mask is None if residual is None else branch.shape == residual.shape
    is_last = norm.weight is not None and norm.normalized_shape == branch.shape[-1:]
    return adds and is_last and branch.numel() > 0 and branch.shape[-1] <= WIDEST_NORM


def linears(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Each layer's output for `x`. Fused, backward's products add up the gradient of `x`, with no pass of its own."""
    return direct.linears(x, layers) if _fuses(x) else [layer(x) for layer in layers]


def linear_gelu(x: Tensor, layer: nn.Linear, approximate: str = "none") -> Tensor:
    """`F.gelu(layer(x))`. The kernels add the bias, and sum its gradient, in the activation's passes."""
    if not (_fuses(x) and _uses_kernels(x) and direct.is_bare(layer) and layer.bias is not None):
        return F.gelu(layer(x), approximate=approximate)
    from gacc.ops.kernels.bias_gelu import BiasGelu

    product, tanh = vars(layer)["forward"](x, with_bias=False), {"none": False, "tanh": True}[approximate]
    out: Tensor = BiasGelu.apply(product, layer.bias, tanh, direct.sink_of(layer, layer.bias))
    return out


def _fuses(x: Tensor) -> bool:
    return _mode != "plain" and not torch.compiler.is_compiling() and x.numel() > 0


def _uses_kernels(x: Tensor) -> bool:
    return _mode == "kernels" and x.dtype != torch.float64


def add_rms_norm(branch: Tensor, residual: Tensor | None, norm: nn.RMSNorm) -> tuple[Tensor, Tensor]:
    """`branch + residual`, and its norm over the last dimension, computed in fp32 and in the dtype of `branch`.

    With no residual the sum is the branch, as in `add_norm`.
    """
    if norm.normalized_shape != branch.shape[-1:]:
        raise ValueError(f"The norm is over {norm.normalized_shape}, and the last dimension is {branch.shape[-1]}.")
    eps = torch.finfo(torch.promote_types(branch.dtype, torch.float32)).eps if norm.eps is None else norm.eps
    if not _fuses(branch) or norm.weight is None or (residual is not None and residual.shape != branch.shape):
        total = branch if residual is None else branch + residual
        return total, _rms_norm.plain(total, norm.weight, eps).to(branch.dtype)
    passes = _rms_norm.REFERENCE
    if _uses_kernels(branch) and branch.shape[-1] <= WIDEST_NORM:
        from gacc.ops.kernels.rms_norm import PASSES as passes
    both: tuple[Tensor, Tensor] = _rms_norm.RmsNorm.apply(branch, residual, norm.weight, eps, passes)
    return both


def rms_norm(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    """`norm(x)` over the last dimension, computed in fp32 and returned in the dtype of `x`."""
    return add_rms_norm(x, None, norm)[1]


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys [batch, length, heads, width] with the two halves of each head turned by a token's angles.

    `cos` and `sin` are fp32, of shape [length, width / 2] or [batch, length, width / 2], and get no gradient.
    """
    tokens, width = query.shape[:-2], 2 * cos.shape[-1]
    has_angles = cos.shape == sin.shape and cos.shape[:-1] == tokens[1 - cos.dim() :]
    if not (has_angles and key.shape[:-2] == tokens and key.shape[-1] == query.shape[-1] == width):
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, cos, sin))
        raise ValueError(f"Queries, keys, cosines and sines of the shapes {shapes} do not fit each other.")
    if not _fuses(query):
        return _rotary.plain(query, cos.detach(), sin.detach()), _rotary.plain(key, cos.detach(), sin.detach())
    turn = _rotary.REFERENCE
    if _uses_kernels(query):
        from gacc.ops.kernels.rotary import turn
    both: tuple[Tensor, Tensor] = _rotary.Rotary.apply(query, key, cos, sin, turn)
    return both


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    if not _fuses(gate) or (gate.shape, gate.dtype) != (up.shape, up.dtype):
        return F.silu(gate) * up
    passes = _swiglu.REFERENCE
    if _uses_kernels(gate):
        from gacc.ops.kernels.swiglu import PASSES as passes
    out: Tensor = _swiglu.SwiGlu.apply(gate, up, passes)
    return out


@unwatched
def adapted_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: nn.Linear,
    up: nn.Linear,
    scale: float,
    mask: Mask | None = None,
) -> Tensor:
    """`F.linear(x, weight, bias) + scale * up(down(x))`, where `down` and `up` have no biases.

    With `mask`, the input of `down` is dropped.
    """
    a, b = down.weight, up.weight
    own = [tensor for tensor in (weight, bias) if tensor is not None]
    fits = direct.is_dense(x) and all(tensor.dtype == direct.compute_dtype(x) for tensor in (a, b, *own))
    if not (fits and _fuses(x)) or any(t.requires_grad for t in own) or torch._C._are_functorch_transforms_active():
        # Not `torch.add(alpha=)`: Inductor, in torch 2.14, drops that factor from the sum of two products.
        plain: Tensor = F.linear(x, weight, bias) + up(down(x if mask is None else dropout(x, mask)) * scale)
        return plain
    rows, sinks = x.reshape(-1, x.shape[-1]).to(a.dtype), (direct.sink_of(down, a), direct.sink_of(up, b))
    flat = None if mask is None else mask._replace(rows=mask.rows.flatten())
    out: Tensor = lora.AdaptedLinear.apply(rows, weight, bias, a, b, scale, sinks, flat, _dropout_pass(rows))
    return out.view(*x.shape[:-1], out.shape[-1])


def is_plain_linear(decoder: nn.Linear) -> bool:
    """Whether a layer computes what its weight, bias and token rows say. One with an adapter or a hook does more."""
    hooks = decoder._forward_pre_hooks, decoder._forward_hooks, decoder._backward_pre_hooks, decoder._backward_hooks
    own = vars(decoder)
    is_replaced = not (isinstance(own.get("forward"), direct.DirectForward | None) or "compiled_linear" in own)
    return type(decoder).forward in (nn.Linear.forward, token_rows.Head.forward) and not is_replaced and not any(hooks)


def linear_argmax(hidden: Tensor, decoder: nn.Linear) -> Tensor:
    """`decoder(hidden).argmax(-1)`, with only a chunk of the logits at once."""
    chunks = hidden.reshape(-1, hidden.shape[-1]).split(projected_loss.chunk_rows(decoder.out_features, hidden.device))
    project = partial(type(decoder).forward, decoder) if is_plain_linear(decoder) else decoder
    return torch.cat([project(chunk).argmax(-1) for chunk in chunks]).view(hidden.shape[:-1])


def linear_cross_entropy(hidden: Tensor, decoder: nn.Linear, labels: Tensor) -> Tensor:
    """The summed cross-entropy of `decoder(hidden)`, in fp32. A label of -100 is ignored.

    Ignored rows are not projected if the host knows the labels: they are a tensor of the batch, a view of one, or on
    the CPU. The host never waits for the device to find out.
    """
    if hidden.shape[:-1].numel() != labels.numel():
        raise ValueError(f"Hidden states {tuple(hidden.shape)} need one label a row, not {tuple(labels.shape)}.")
    fuses = _fuses(labels) and hidden.dtype != torch.float64 and is_plain_linear(decoder)
    known = host_copies.on_host(labels) if fuses else None
    hidden = hidden.reshape(-1, hidden.shape[-1])
    labels = labels.reshape(-1).to(hidden.device, non_blocking=True)
    if not fuses:
        return F.cross_entropy(decoder(hidden).float(), labels, reduction="sum")
    if known is not None:
        hidden, labels = projected_loss.labelled_rows(hidden, labels, known, decoder.out_features)
    rows = projected_loss.REFERENCE
    if _mode == "kernels":
        from gacc.ops.kernels import cross_entropy

        rows = projected_loss.Rows(cross_entropy.score, cross_entropy.differentiate)
    dtype = direct.compute_dtype(hidden)
    if isinstance(decoder, token_rows.Head):
        weight, shift = decoder.frozen_weight.to(dtype), decoder.shift(hidden)
    else:
        weight, shift = decoder.weight.to(dtype), None
    bias = None if decoder.bias is None else decoder.bias.to(dtype)
    sinks = direct.sink_of(decoder, weight), direct.sink_of(decoder, bias)
    return projected_loss.loss(hidden.to(dtype), weight, bias, labels.contiguous(), rows, sinks, shift)
