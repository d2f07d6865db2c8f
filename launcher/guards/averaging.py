"""Telling a mean from a sum by the last operations of a loss's graph, which takes no second forward pass."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

_MEAN = 1
"""ATen's number for `reduction="mean"`."""
_KEEP_THE_SCALE = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "View", "Squeeze", "Unsqueeze", "Clone", "Alias", "Sqrt")


def is_mean(loss: Tensor, sizes: Collection[int]) -> bool:
    """Whether every term of `loss` is averaged, or divided by one of `sizes`, and not multiplied back."""
    return _is_mean(loss.grad_fn, sizes, 0)


def _is_mean(node: Any, sizes: Collection[int], depth: int) -> bool:
    if node is None or depth > 24:
        return False
    kind = node.name().partition("Backward")[0]
    inputs = [each for each, _ in node.next_functions if each is not None]
    if kind == "Mean":
        return bool(node._saved_self_sym_numel > 1)
    if hasattr(node, "_saved_reduction"):
        return bool(node._saved_reduction == _MEAN)
    if kind in ("Mul", "Div"):
        if len(inputs) != 1 or (factor := _constant(node, kind)) is None:
            return False
        if kind == "Div" and factor in sizes:
            return True
        if (factor > 1) == (kind == "Mul") and factor != 1:
            return False
    elif kind not in _KEEP_THE_SCALE and not (kind == "Sum" and set(node._saved_self_sym_sizes) <= {1}):
        return False
    return bool(inputs) and all(_is_mean(each, sizes, depth + 1) for each in inputs)


def _constant(node: Any, kind: str) -> float | None:
    """The size of the operand that needs no gradient, if it is one number and, in a quotient, the divisor."""
    first_is_constant = node.next_functions[0][0] is None
    name = "self" if first_is_constant else "other"
    if (first_is_constant and kind == "Div") or getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None):
        return None  # Unpacking would set off a checkpointed function's second run.
    value = getattr(node, f"_saved_{name}")
    return None if isinstance(value, Tensor) and value.numel() != 1 else abs(float(value))
