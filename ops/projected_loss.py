"""The vocabulary projection and its cross-entropy, a chunk of rows at a time.

Only one chunk of logits exists at once. Forward keeps the last, and backward works the others out again,
turns each into its gradient in place, and writes the weight's gradient straight into its bucket.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.ops import direct
from gacc.ops.layout import round_up

CHUNK = {"cpu": 1 << 24, "cuda": 1 << 27}
"""The most logits in a chunk, by device type."""
_CPU_TILE = 1 << 18


class Rows(NamedTuple):
    """The cross-entropy's forward and backward over rows of logits. A negative label is ignored."""

    score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Takes logits and labels, and returns each row's log-sum-exp and its loss."""
    differentiate: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    """Takes logits, labels, the log-sum-exps and a scale, and overwrites the logits with the scaled gradient."""


def _tile_rows(logits: Tensor) -> int:
    return max(_CPU_TILE // logits.shape[1], 1) if logits.device.type == "cpu" else len(logits)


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


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return direct.project(hidden, weight, bias, hidden.new_empty(len(hidden), round_up(len(weight)))[:, : len(weight)])


def chunk_rows(classes: int, device: torch.device) -> int:
    return max(CHUNK.get(device.type, CHUNK["cpu"]) // classes, 1)


def _chunks(rows: int, weight: Tensor) -> list[slice]:
    """Splits the rows into chunks. The short one comes first, since only the last is not worked out twice."""
    size = chunk_rows(len(weight), weight.device)
    return [slice(max(end - size, 0), end) for end in reversed(range(rows, 0, -size))]


class _Temporary:
    """A sink for a gradient that goes back through autograd."""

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


def _open(sink: direct.Sink | None, parameter: Tensor) -> direct.Sink:
    return sink if sink is not None and sink.is_open() else _Temporary(parameter)


class ProjectedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        rows: Rows,
        sinks: tuple[direct.Sink | None, direct.Sink | None],
    ) -> Tensor:
        scores, logits = [], None
        for chunk in _chunks(len(hidden), weight):
            del logits
            logits = _project(hidden[chunk], weight, bias)
            scores.append(rows.score(logits, labels[chunk]))
        ctx.save_for_backward(hidden, weight, bias, labels, *(log_sums for log_sums, _ in scores))
        ctx.rows, ctx.sinks, ctx.last_logits = rows, sinks, logits
        return torch.cat([losses for _, losses in scores]).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, *log_sums = ctx.saved_tensors
        weight_sink, bias_sink = _open(ctx.sinks[0], weight), _open(ctx.sinks[1], bias)
        grad_hidden = torch.empty_like(hidden)
        for chunk, log_sum in reversed(list(zip(_chunks(len(hidden), weight), log_sums, strict=True))):
            grad = _project(hidden[chunk], weight, bias) if ctx.last_logits is None else ctx.last_logits
            ctx.last_logits = None
            ctx.rows.differentiate(grad, labels[chunk], log_sum, scale)
            torch.mm(grad, weight, out=grad_hidden[chunk])
            if ctx.needs_input_grad[1]:
                direct.write_product(weight_sink, grad.t(), hidden[chunk])
            if ctx.needs_input_grad[2]:
                direct.write_column_sums(bias_sink, grad)
            del grad
        returned = (sink.gradient if isinstance(sink, _Temporary) else None for sink in (weight_sink, bias_sink))
        return grad_hidden, *returned, None, None, None
