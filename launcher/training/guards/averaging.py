"""Telling a mean from a sum by the last operations of a loss's graph, which takes no second forward pass."""

import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

_MEAN = 1
"""ATen's number for `reduction="mean"`."""
_KEEP_THE_SCALE = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "View", "Squeeze", "Unsqueeze", "Clone", "Alias", "Sqrt")


def is_mean(loss: Tensor, sizes: Collection[int]) -> bool:
    """Whether a term of `loss` is averaged over the batch and not multiplied back. `sizes` are its terms and rows."""
    nodes, seen, mean_losses = [loss.grad_fn], set(), 0
    while nodes:
        node: Any = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        kind = node.name().partition("Backward")[0]
        if kind == "Mean":
            shape = tuple(node._saved_self_sym_sizes)
            if shape and (shape[0] in sizes or math.prod(shape) in sizes):
                return True
        elif getattr(node, "_saved_reduction", None) == _MEAN:
            mean_losses += not _has_one_row(node)
        elif kind == "Div" and _constant(node, kind) in sizes:
            return True
        elif _keeps_a_mean(node, kind, sizes):
            nodes += [each for each, _ in node.next_functions]
    is_one_a_sample = mean_losses > 2 and mean_losses in sizes
    return mean_losses > 0 and not is_one_a_sample


def _has_one_row(node: Any) -> bool:
    """Whether a loss function was given a single sample."""
    if not hasattr(node, "_raw_saved_target") or getattr(node._raw_saved_target, "unpack_hook", None):
        return False
    return tuple(node._saved_target.shape[:1]) in ((), (1,))


def _keeps_a_mean(node: Any, kind: str, sizes: Collection[int]) -> bool:
    if kind == "Sum":
        return set(node._saved_self_sym_sizes) <= {1}
    if kind not in ("Mul", "Div"):
        return kind in _KEEP_THE_SCALE
    if not (factor := _constant(node, kind)):
        return False
    # A size, or a size times a round weight such as 0.01, turns a mean back into a sum.
    return kind == "Div" or not any(_is_round(factor / size) for size in sizes)


def _is_round(weight: float) -> bool:
    return math.isclose(weight, float(f"{weight:.2g}"), rel_tol=1e-5) and not 0.1 < weight < 0.5


def _constant(node: Any, kind: str) -> float | None:
    """The size of the operand that needs no gradient, if it is one number and, in a quotient, the divisor."""
    first, second = [*(each for each, _ in node.next_functions), None][:2]
    if (first is not None and second is not None) or (first is None and kind == "Div"):
        return None
    name = "self" if first is None else "other"
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None):
        return None  # Unpacking would set off a checkpointed function's second run.
    value = getattr(node, f"_saved_{name}")
    return None if isinstance(value, Tensor) and value.numel() != 1 else abs(float(value))
