"""The vocabulary projection and its cross-entropy. Each logit is computed once, and becomes its gradient in place.

Few rows keep their logits for backward, which writes the weight's gradient straight into its bucket. Many rows go a
chunk at a time, and forward takes each chunk's gradients too, which backward then only scales. The choice is whichever
takes less memory: all the logits, or a chunk of them and an fp32 gradient of the weight.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.ops import direct
from gacc.ops.layout import ALIGN, round_up
from gacc.ops.token_rows import Shift

IGNORED = -100
CHUNK = {"cpu": 1 << 24, "cuda": 1 << 27}
"""The usual number of logits in a chunk, by device type."""
_PRODUCT_ROWS = 128
"""The height of a GPU's tile of a product."""
_WIDENED = {"cpu": 1 << 18, "cuda": 1 << 26}
"""The logits that the reference takes in fp32 at once, by device type."""
SPLIT_ABOVE = 4096
"""A larger vocabulary of an odd size is multiplied in two parts."""
EARLY_SCALE = 256.0
"""The factor on the gradients that forward takes, before the loss scale is known. It keeps small ones within fp16."""
_CHANGED_UNSEEN = "The batch's labels were changed through `.data`, which the host cannot see. Change them directly."


class Rows(NamedTuple):
    """The cross-entropy's forward and backward over rows of logits. A negative label is ignored."""

    score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Takes logits and labels, and returns each row's log-sum-exp and its loss."""
    differentiate: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    """Takes logits, labels, the log-sum-exps and a scale, and overwrites the logits with the scaled gradient."""


def _tile_rows(logits: Tensor, device: str | None = None) -> int:
    return max(_WIDENED.get(device or logits.device.type, _WIDENED["cuda"]) // logits.shape[1], 1)


def _score(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_sums = torch.cat([tile.float().logsumexp(1) for tile in logits.split(_tile_rows(logits))])
    right = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return log_sums, torch.where(labels >= 0, log_sums - right, 0.0)


def _differentiate(logits: Tensor, labels: Tensor, log_sums: Tensor, scale: Tensor) -> None:
    columns = [labels.clamp(min=0), log_sums, scale * (labels >= 0)]
    rows = _tile_rows(logits)
    for tile, label, log_sum, factor in zip(
        logits.split(rows), *(x[:, None].split(rows) for x in columns), strict=True
    ):
        tile.copy_(tile.float().sub_(log_sum).exp_().mul_(factor).scatter_add_(1, label, -factor))


REFERENCE = Rows(_score, _differentiate)


def _parts(classes: int) -> list[slice]:
    """The vocabulary as an aligned part and a short rest.

    cuBLAS has its fast kernels only for sizes that are multiples of 8. Padding the weight instead would copy it.
    """
    aligned = classes - classes % ALIGN
    return [slice(None)] if classes % 8 == 0 or classes <= SPLIT_ABOVE else [slice(aligned), slice(aligned, None)]


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, shift: Shift | None) -> Tensor:
    logits = hidden.new_empty(len(hidden), round_up(len(weight)))[:, : len(weight)]
    for part in _parts(len(weight)):
        direct.project(hidden, weight[part], None if bias is None else bias[part], logits[:, part])
    return logits if shift is None else shift.add_to(logits)


def _shift(ids: Tensor | None, values: Tensor | None, chunk: slice = slice(None)) -> Shift | None:
    return None if ids is None or values is None else Shift(ids, values[chunk])


def chunk_rows(classes: int, device: torch.device) -> int:
    rows = max(CHUNK.get(device.type, CHUNK["cpu"]) // classes, 1)
    return rows - rows % _PRODUCT_ROWS or rows


class _Temporary:
    """A sink for a gradient that does not go to its bucket at once."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.gradient: Tensor | None = None

    def is_open(self) -> bool:
        return True

    def destination(self) -> tuple[Tensor, bool]:
        fresh = self.gradient is None
        if self.gradient is None:
            self.gradient = torch.empty_like(self.parameter, dtype=torch.float32)
        return self.gradient, fresh


Sinks = Sequence[direct.Sink | None]
"""Those of the weight and the bias."""


def _backpropagate(grad: Tensor, hidden: Tensor, weight: Tensor, grad_hidden: Tensor | None, sinks: Sinks) -> None:
    """Takes the logits' gradient into `grad_hidden` and the sinks, leaving out those that are None."""
    parts = _parts(len(weight))
    if grad_hidden is not None:
        for index, part in enumerate(parts):
            direct.add_product(grad_hidden, index == 0, grad[:, part], weight[part])
    if sinks[0] is not None:
        out, fresh = sinks[0].destination()
        for part in parts:
            direct.add_product(out[part], fresh, grad[:, part].t(), hidden)
    if sinks[1] is not None:
        direct.write_column_sums(sinks[1], grad)


def _held(sinks: Sinks) -> list[Tensor | None]:
    return [sink.gradient if isinstance(sink, _Temporary) else None for sink in sinks]


class _KeptLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shifts: Tensor | None,
        shifted_ids: Tensor | None,
        labels: Tensor,
        rows: Rows,
        sinks: Sinks,
    ) -> Tensor:
        ctx.rows, ctx.sinks = rows, sinks
        ctx.logits = _project(hidden, weight, bias, _shift(shifted_ids, shifts))
        log_sums, losses = rows.score(ctx.logits, labels)
        ctx.save_for_backward(hidden, Tensor.detach(weight), bias, shifts, shifted_ids, labels, log_sums)
        ctx.set_materialize_grads(False)
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor | None) -> tuple[Tensor | None, ...]:
        if scale is None:
            return (None,) * 8
        hidden, weight, bias, shifts, shifted_ids, labels, log_sums = ctx.saved_tensors
        grad, ctx.logits = ctx.logits, None
        if grad is None:  # A second backward through the same graph finds the logits used up.
            grad = _project(hidden, weight, bias, _shift(shifted_ids, shifts))
        ctx.rows.differentiate(grad, labels, log_sums, scale)
        sinks = [
            None if not needed else sink if sink is not None and sink.is_open() else _Temporary(parameter)
            for sink, parameter, needed in zip(ctx.sinks, (weight, bias), ctx.needs_input_grad[1:], strict=False)
        ]
        grad_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        _backpropagate(grad, hidden, weight, grad_hidden, sinks)
        grad_shifts = None if shifts is None else grad.index_select(1, shifted_ids)
        return grad_hidden, *_held(sinks), grad_shifts, None, None, None, None


def _scaled(sink: direct.Sink | None, gradient: Tensor | None, scale: Tensor) -> Tensor | None:
    """The gradient times `scale`: written to the sink if that is open, and else returned for autograd."""
    if gradient is None or sink is None or not sink.is_open():
        return None if gradient is None else gradient * scale
    out, fresh = sink.destination()
    if fresh:
        torch.mul(gradient, scale, out=out)
    else:
        out.addcmul_(gradient, scale)
    return None


class _EarlyGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shifts: Tensor | None,
        shifted_ids: Tensor | None,
        labels: Tensor,
        rows: Rows,
        sinks: Sinks,
        chunks: list[slice],
    ) -> Tensor:
        grad_hidden = hidden.new_empty(hidden.shape) if hidden.requires_grad else None
        grad_shifts = None if shifts is None else torch.empty_like(shifts)
        early = [_Temporary(x) if x is not None and x.requires_grad else None for x in (weight, bias)]
        scale, losses = hidden.new_full((), EARLY_SCALE, dtype=torch.float32), []
        for chunk in chunks:
            logits = _project(hidden[chunk], weight, bias, _shift(shifted_ids, shifts, chunk))
            log_sums, each = rows.score(logits, labels[chunk])
            losses.append(each)
            rows.differentiate(logits, labels[chunk], log_sums, scale)
            _backpropagate(logits, hidden[chunk], weight, None if grad_hidden is None else grad_hidden[chunk], early)
            if grad_shifts is not None and shifted_ids is not None:
                grad_shifts[chunk] = logits.index_select(1, shifted_ids)
            del logits
        ctx.save_for_backward(grad_hidden, grad_shifts, *_held(early))
        ctx.set_materialize_grads(False)
        ctx.sinks = sinks
        return torch.cat(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor | None) -> tuple[Tensor | None, ...]:
        if scale is None:
            return (None,) * 9
        # With a dimension, so that it is not first rounded to the precision of what it multiplies.
        factor = (scale / EARLY_SCALE).view(1)
        grad_hidden, grad_shifts, *early = ctx.saved_tensors
        if grad_hidden is not None:
            grad_hidden = torch.mul(grad_hidden, factor, out=torch.empty_like(grad_hidden))
        if grad_shifts is not None:
            grad_shifts = torch.mul(grad_shifts, factor, out=torch.empty_like(grad_shifts))
        return grad_hidden, *map(_scaled, ctx.sinks, early, [factor] * 2), grad_shifts, None, None, None, None, None


def _chunk_size(weight: Tensor) -> int:
    """The rows in a chunk. Each chunk reads and writes the weight's whole gradient, so that needs a fair number."""
    rows = chunk_rows(len(weight), weight.device)
    return max(rows, weight.shape[1]) if torch.is_grad_enabled() and weight.requires_grad else rows


def labelled_rows(hidden: Tensor, labels: Tensor, known: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The rows that have a label, and their labels. `known` holds the values of `labels` on the host."""
    values = known.numpy().reshape(-1)
    (rows,) = (values != IGNORED).nonzero()
    outside = (values[rows] < 0) | (values[rows] >= classes)
    if outside.any():
        raise IndexError(f"The label {values[rows][outside][0]} is not one of the {classes} classes, nor {IGNORED}.")
    if len(rows) == len(values):
        return hidden, labels
    # With no label at all, one ignored row gives the weights a gradient of zero, as torch does.
    index = torch.from_numpy(rows) if len(rows) else torch.zeros(1, dtype=torch.int64, device="cpu")
    index = index.to(hidden.device, non_blocking=True)
    kept = labels.index_select(0, index)
    if not labels.is_cpu:
        torch._assert_async((labels != IGNORED).sum() == (kept != IGNORED).sum(), _CHANGED_UNSEEN)
    return hidden.index_select(0, index), kept


def loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    rows: Rows,
    sinks: Sinks,
    shift: Shift | None = None,
) -> Tensor:
    """The summed cross-entropy of `F.linear(hidden, weight, bias)` and `shift`, for tensors of one dtype."""
    shifted_ids, shifts = shift or (None, None)
    size = _chunk_size(weight)
    chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    inputs = hidden, weight, bias, shifts

    def score(chunk: slice) -> Tensor:
        return rows.score(_project(hidden[chunk], weight, bias, _shift(shifted_ids, shifts, chunk)), labels[chunk])[1]

    if not torch.is_grad_enabled() or not any(x is not None and x.requires_grad for x in inputs):
        return torch.cat([score(chunk) for chunk in chunks]).sum()
    gradient_rows = 4 * weight.shape[1] // hidden.element_size() if weight.requires_grad else 0
    arguments = *inputs, shifted_ids, labels, rows, sinks
    keeps = len(hidden) <= size + gradient_rows
    total: Tensor = _KeptLogits.apply(*arguments) if keeps else _EarlyGradients.apply(*arguments, chunks)
    return total
