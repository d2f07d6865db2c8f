"""Fusing a model's own vocabulary projection with the `F.cross_entropy` of a task's own loss.

Inside a forward, a wide linear layer's output is deferred. If it then reaches the cross-entropy, the whole logits never
exist, and rows with an ignored label are not projected at all. Anything else that uses it gets the real values.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gacc.launcher.model.deferred import Deferred, Projection, defer
from gacc.launcher.task import Batch
from gacc.ops import direct, fused
from gacc.ops.unwatched import unwatched

FEWEST_CLASSES = 4096
IGNORED = -100
_CHANGED_UNSEEN = "The loss changed its labels through `.data`. Change them directly, or set ops.fused=false."


@dataclass
class _Forward:
    on_host: dict[int, tuple[Tensor, Tensor, int]]
    """By the storage of each integer tensor of the batch: its copy on the host, itself and its version.

    Holding it keeps another storage from taking that address.
    """
    projections: list[Projection] = field(default_factory=list)
    is_over: bool = False

    def host_labels(self, labels: Tensor) -> Any:
        """The values of labels that view the batch, which the host knows without waiting for the device. Else None."""
        host, placed, version = self.on_host.get(labels.untyped_storage()._cdata, (None, labels, 0))
        if host is None or labels._version != version:
            return None
        start = host.storage_offset() + labels.storage_offset() - placed.storage_offset()
        return host.as_strided(labels.shape, labels.stride(), start).numpy()


_current: _Forward | None = None


@contextlib.contextmanager
def fusing(batch: Batch, host: Batch | None) -> Iterator[None]:
    """Encloses a forward on `batch`, which was placed from `host`. What outlives it gets its values at the end."""
    global _current
    on_host = {
        placed.untyped_storage()._cdata: (own, placed.detach(), placed._version)
        for placed, own in zip(tree_leaves(batch), tree_leaves(host), strict=False)
        if type(own) is Tensor and own.dtype == torch.int64 and direct.is_dense(own) and own.is_cpu
        if own.is_contiguous() and not placed.is_inference()
    }
    before, forward = _current, _Forward(on_host)
    _current = forward
    try:
        yield
        for projection in forward.projections:
            projection.compute()
    finally:
        _current, forward.is_over = before, True
        forward.projections.clear()
        on_host.clear()


def _is_ordinary() -> bool:
    """Whether this call is in a fusing forward, and under no compiler or transform. Nor may it be run again later."""
    if torch.compiler.is_compiling() or _current is None or not (fused.is_on() and torch.is_grad_enabled()):
        return False
    is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return not (is_checkpointed or torch._C._are_functorch_transforms_active())


def is_wide(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and module.out_features >= max(FEWEST_CLASSES, module.in_features + 1)


class DeferringLinear(direct.DirectLinear):
    @unwatched
    def __call__(self, input: Tensor, with_bias: bool = True) -> Tensor:
        layer = self.module
        if not (_is_ordinary() and with_bias and direct.is_dense(input) and not isinstance(input, Deferred)):
            return super().__call__(input, with_bias)
        dtype, own = direct.compute_dtype(input), [each for each in (layer.weight, layer.bias) if each is not None]
        is_swapped = not all(isinstance(each, nn.Parameter) for each in own)
        trains = any(each.requires_grad for each in (input, *own))  # A teacher's weights may move before it is read.
        if is_swapped or not trains or dtype == torch.float64 or any(each.dtype != dtype for each in own):
            return super().__call__(input)
        out = defer(input.to(dtype, memory_format=torch.contiguous_format, copy=True), layer)
        assert _current is not None
        _current.projections.append(out.projection)
        return out


class _Either(torch.autograd.Function):
    """The fused loss, whose gradient goes through the logits instead wherever something may look for it there.

    That is in a `torch.autograd.grad` inside the task's loss, which may also want a second derivative, or under a hook.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Deferred, labels: Tensor, forward: _Forward) -> Tensor:
        ctx.projection, ctx.rows, ctx.labels, ctx.forward = logits.projection, logits.rows, labels, forward
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projection, labels = ctx.projection, ctx.labels
        if ctx.forward.is_over and not projection.is_hooked:
            return grad, None, None, None
        layer, rows = projection.layer, _upload(ctx.rows, labels.device)
        chances = F.linear(projection.hidden[rows], layer.weight, layer.bias).float().softmax(1)
        right = torch.arange(chances.size(1), device=labels.device) == labels[:, None]
        return None, (chances - right.float()) * (grad * (labels >= 0))[:, None], None, None


def _upload(rows: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(rows)).to(device, non_blocking=True)


def _cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int = IGNORED, reduction: str = "mean", **rest: Any
) -> Tensor | None:
    """`F.cross_entropy` of deferred logits [rows, classes], or None to leave the call to torch."""
    if not (isinstance(input, Deferred) and _current is not None and _is_ordinary()):
        return None
    has_options = rest.pop("label_smoothing", 0) or any(value is not None for value in rest.values())
    fits = input.dim() == 2 and target.shape == input.shape[:1] and target.dtype == torch.int64
    if has_options or reduction not in ("sum", "mean") or not fits or target.device != input.device:
        return None
    projection, rows, classes = input.projection, input.rows, input.size(1)
    known = _current.host_labels(target)
    kept = np.arange(len(rows)) if known is None else np.flatnonzero(known != ignore_index)
    if projection.is_computed or projection.is_hooked or not len(kept):
        return None
    if known is not None and not 0 <= known[kept].min() <= known[kept].max() < classes:
        return None  # Torch's error names the label.
    # Any other negative label goes past the last class, so that it is not taken for an ignored one.
    labels = target.masked_fill(target < 0, classes).masked_fill_(target == ignore_index, IGNORED)
    hidden, wanted = projection.hidden, labels if len(kept) == len(rows) else labels[_upload(kept, labels.device)]
    if wanted is not labels:
        torch._assert_async((labels >= 0).sum() == (wanted >= 0).sum(), _CHANGED_UNSEEN)
    if not np.array_equal(rows[kept], np.arange(len(hidden))):
        hidden = hidden.index_select(0, _upload(rows[kept], labels.device))
    with torch.autocast(labels.device.type, enabled=False):
        total = fused.linear_cross_entropy(hidden, projection.layer, wanted)
    loss: Tensor = _Either.apply(total, input, labels, _current)
    loss = loss if reduction == "sum" else loss / (labels >= 0).sum()
    return loss if torch.is_autocast_enabled(labels.device.type) else loss.to(input.dtype)


Deferred.fusions[F.cross_entropy] = _cross_entropy
