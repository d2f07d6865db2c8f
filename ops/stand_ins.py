"""Ops for fake CPU tensors that take the memory which a GPU's kernels would. `gacc plan` uses them.

Backward on fake CUDA tensors needs a GPU, so a plan for GPUs runs on fake CPU tensors, with a stand-in for each op
that keeps other tensors there.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gacc.ops import dropout, projected_loss, rms_norm, swiglu

_AUTOCAST_TO_FP32 = {F.layer_norm, F.group_norm, F.softmax, F.log_softmax, torch.softmax, Tensor.softmax}
"""CUDA's autocast runs these in fp32, and the CPU's does not."""


class _AsOnGpu(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func is F.scaled_dot_product_attention:  # Only the GPU's fused kernels do dropout, and they keep no mask.
            if len(args) > 4:
                args[4] = 0.0
            kwargs.pop("dropout_p", None)
        elif func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask is one byte for each element.
        elif func in _AUTOCAST_TO_FP32 and args and torch.is_autocast_enabled("cpu"):
            args[0] = args[0].float()
        return func(*args, **kwargs)


def on_device(
    device: str, forward: Callable[..., Any], first: Callable[[], AbstractContextManager[object]]
) -> Callable[..., Any]:
    """`forward` with the stand-ins for that device. The function mode `first` sees each call before they do."""
    if device == "cpu":
        return forward

    @functools.wraps(forward)
    def as_on_gpu(*args: Any, **kwargs: Any) -> Any:
        with _AsOnGpu(), first():
            return forward(*args, **kwargs)

    return as_on_gpu


def drop(x: Tensor, mask: dropout.Mask, residual: Tensor | None) -> Tensor:
    """Stands in for the dropout kernel, which makes its result and no temporary."""
    return torch.empty_like(x) if residual is None else x + residual


def add_norm(
    branch: Tensor, residual: Tensor | None, norm: nn.LayerNorm, mask: dropout.Mask | None = None
) -> tuple[Tensor, Tensor]:
    """Stands in for the add-and-norm kernel, which keeps only the sum, with no fp32 copy."""
    if mask is None:
        total = branch if residual is None else branch + residual
    else:
        total = dropout.Dropout.apply(branch, mask, residual, drop)
    return total, torch.layer_norm(total, norm.normalized_shape, norm.weight, norm.bias).to(branch.dtype)


def _rms_norm_forward(
    branch: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    total = branch if residual is None else branch + residual
    return total, torch.empty_like(branch), branch.new_empty(branch.shape[:-1], dtype=torch.float32)


def _rms_norm_backward(
    grad_out: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(total), torch.empty_like(weight)


def turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    """Stands in for the rotary kernel, which makes its results and no temporary."""
    return torch.empty_like(query), torch.empty_like(key)


RMS_NORM = rms_norm.Passes(_rms_norm_forward, _rms_norm_backward)
SWIGLU = swiglu.Passes(
    lambda gate, up: torch.empty_like(gate), lambda grad, gate, up: (torch.empty_like(gate), torch.empty_like(up))
)


def loss_rows(device: str) -> projected_loss.Rows:
    """Stands in for the fused loss with one tile of its logits, since all tiles take the same memory."""

    def tile(logits: Tensor) -> None:
        logits[: projected_loss._tile_rows(logits, device)].float().exp()

    def score(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        tile(logits)
        return logits.new_empty(len(logits), dtype=torch.float32), logits.new_empty(len(logits), dtype=torch.float32)

    return projected_loss.Rows(score, lambda logits, *_: tile(logits))
