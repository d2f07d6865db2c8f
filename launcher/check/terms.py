"""How many terms a loss really has, read from its calls of PyTorch's loss functions."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_BY_LABEL = (F.cross_entropy, F.nll_loss)
_BY_ELEMENT = (
    F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits,
)  # fmt: skip


class Terms(NamedTuple):
    function: str
    counts: list[int]
    """The first is the number of values summed. The others are also fair, such as one term for each row."""


class _Call(NamedTuple):
    function: Any
    result: Tensor
    live: Tensor
    """For each value that the function worked out, whether it is a term."""


def _live(function: Any, target: Tensor, kwargs: Any) -> Tensor:
    if function in _BY_ELEMENT:
        return torch.ones_like(target, dtype=torch.bool)
    if target.is_floating_point():  # Class probabilities, where a row of zeros is ignored.
        return target.sum(min(1, target.dim() - 1)) != 0
    is_labelled: Tensor = target != kwargs["ignore_index"]
    return is_labelled


class _Watch(TorchFunctionMode):
    """Keeps each call of a loss function that has a gradient and is not a mean."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _BY_LABEL + _BY_ELEMENT and result.requires_grad and kwargs["reduction"] in ("sum", "none"):
            self.calls.append(_Call(func, result, _live(func, args[1], kwargs)))
        return result


def find(compute_loss: Callable[[], Tensor]) -> Terms | None:
    """Counts the terms of a loss that is the plain or masked sum of what one call gives. None for any other."""
    with _Watch() as watch:
        loss = compute_loss()
    if len(watch.calls) != 1 or not loss.requires_grad:
        return None
    function, result, live = watch.calls[0]
    (weights,) = torch.autograd.grad(loss, result, allow_unused=True, materialize_grads=True)
    kept = weights == 1
    is_masked_sum = bool((kept | (weights == 0)).all())
    if not is_masked_sum or not math.isclose(result[kept].sum().item(), loss.item(), rel_tol=1e-3):
        return None
    live = live & kept
    counts = [int(live.sum())]
    if function in _BY_ELEMENT and live.numel():
        # A term may also be a row of any leading dimensions that has a live element, or simply a sample.
        for rows in itertools.accumulate(live.shape, operator.mul):
            counts.append(int(live.reshape(rows, -1).any(1).sum()))
        counts.extend(live.shape[:1])
    return Terms(function.__name__, counts)
