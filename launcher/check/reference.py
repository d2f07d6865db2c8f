"""One PyTorch process: a model, its loss and its gradients. None of the engine's code runs here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gacc.launcher.check.fields import PlainFields
from gacc.launcher.data.fetching import copied, fetch
from gacc.launcher.errors import InputError
from gacc.launcher.model.dropout import Sites, keyed
from gacc.launcher.model.rows import as_columns, require_alike, widened
from gacc.launcher.task import Batch, Task, forward_name
from gacc.launcher.task.abilities import HasBatchLoss
from gacc.ops.torch_private import tree_map_only

Tensors = dict[str, Tensor]
"""By parameter name: flat, fp32 and on the CPU."""
Draws = Sequence[tuple[int, int]]
"""The index and the seed of each sample."""


def length(tensor: Tensor) -> float:
    """The L2 norm of a flat tensor, summed in float64 a part at a time."""
    return math.sqrt(sum(float(part.double().square().sum()) for part in tensor.split(1 << 20)))


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*map(length, tensors))


def clip_factor(gradient_norm: float, max_norm: float | None) -> float:
    return 1.0 if max_norm is None else min(1.0, max_norm / (gradient_norm + 1e-6))


def flat(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", torch.float32, copy=True).reshape(-1)


@dataclass
class Sums:
    """A loss and its gradients, summed over some samples."""

    loss: float = 0.0
    gradients: Tensors = field(default_factory=dict)
    """The gradient of each parameter that was used."""
    norm: float = 0.0
    loss_bulk: float = 0.0
    bulk: dict[str, float] = field(default_factory=dict)
    """The sizes of the summands, added up. Rounding grows with these, however much of them cancels."""

    def add(self, other: "Sums", factor: float = 1.0, dtype: torch.dtype = torch.float32) -> None:
        """Adds `other`, with its gradients times `factor`, and rounds their sum to `dtype`."""
        self.loss += other.loss
        self.loss_bulk += other.loss_bulk
        for name, gradient in other.gradients.items():
            self.gradients[name] = (gradient * factor + self.gradients.get(name, 0.0)).to(dtype).float()
            self.bulk[name] = self.bulk.get(name, 0.0) + other.bulk[name] * factor


def _one_number(loss: object, method: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(f"The task's {method} must return one tensor with one element: the sum of the loss terms.")
    return loss.float().sum()


class Reference:
    def __init__(
        self, task: Task, model: nn.Module, samples: Sequence[Any], device: torch.device, precision: torch.dtype
    ) -> None:
        self.task = task
        self.model = model.to(device)
        self.samples = samples
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
        self.sites: Sites | None = None
        self._device = device
        self._precision = precision
        self._fields = PlainFields(task, model, self._call)

    def begin(self, draws: Draws) -> None:
        """Names the samples of the update whose parts are to be run."""
        self._fields.begin(partial(self.collate, draws))

    def weights(self) -> Tensors:
        return {name: flat(p) for name, p in self.parameters.items()}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, p in self.parameters.items():
            p.copy_(weights[name].view(p.shape))

    def collate(self, draws: Draws) -> Batch:
        indices, seeds = zip(*draws, strict=True)
        return self.task.collate(copied(fetch(self.samples, indices, seeds)), list(seeds))

    def count(self, draws: Draws) -> int:
        return int(self.task.count(self.collate(draws)))

    def forward(self, draws: Draws, rounded: bool = False) -> Any:
        """What `loss` or `encode` returns: in fp32, unless `rounded` or the weights need the run's precision."""
        batch = self.collate(draws)
        self._fields.add_to(batch, rounded)
        with keyed(self.sites, self.task, batch, [seed for _, seed in draws]):
            return self._call(forward_name(self.task), batch, rounded)

    def _call(self, method: str, batch: Batch, rounded: bool) -> Any:
        batch = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), batch)
        low = self._precision != torch.float32 and (rounded or self.dtypes != {torch.float32})
        with torch.autocast(self._device.type, self._precision if low else None, enabled=low):
            return getattr(self.task, method)(self.model, batch)

    def loss(self, draws: Draws, rounded: bool = False) -> Tensor:
        return _one_number(self.forward(draws, rounded), "loss")

    def backward(self, draws: Draws, weight: float = 1.0, scale: float = 1.0, rounded: bool = False) -> Sums:
        """The loss times `weight`, and the gradients of that times `scale`."""
        loss = self.loss(draws, rounded) * weight
        if loss.requires_grad:
            (loss * scale).backward()
        gradients = {name: flat(p.grad) for name, p in self.parameters.items() if p.grad is not None}
        self.model.zero_grad()
        bulk = {name: length(gradient) for name, gradient in gradients.items()}
        return Sums(loss.item(), gradients, math.hypot(*bulk.values()), abs(loss.item()), bulk)

    def update(
        self,
        shares: Sequence[Sequence[Draws]],
        terms: int,
        max_norm: float | None = None,
        scale: float = 1.0,
        rounding: torch.dtype | None = None,
    ) -> Sums:
        """The mean loss of the terms, and its gradient. Each share of the batch is run in the parts given.

        With `max_norm`, each of N shares clips N times its gradient, and the norm is the root mean square of theirs.
        With `rounding`, the model runs in the run's precision, and sums are rounded to that dtype.
        """
        total = Sums()
        norms = []
        for parts in shares:
            share = Sums()
            for part in parts:
                sums = self.backward(part, 1 / terms, scale, rounded=rounding is not None)
                share.add(sums, dtype=torch.float32 if rounding is None else rounding)
            share_norm = len(shares) * norm(share.gradients.values()) / scale
            norms.append(share_norm)
            total.add(share, clip_factor(share_norm, max_norm) / scale)
        if max_norm is None:
            total.norm = norm(total.gradients.values())
        else:
            total.norm = math.hypot(*norms) / len(norms) ** 0.5
        return total


class BatchReference(Reference):
    """The reference of a task with `batch_loss`.

    A part of an update is encoded on its own, and put among the other rows of one forward of the whole. Its loss is
    its share of the update's, with the gradient that comes through its rows.
    """

    def begin(self, draws: Draws) -> None:
        self._whole = list(draws)
        self._columns: dict[bool, dict[str, Tensor]] = {}

    def _encode(self, draws: Draws, rounded: bool) -> dict[str, Tensor]:
        columns = as_columns(self.forward(draws, rounded), len(draws), "encode")
        return {name: widened(column).to(self._device) for name, column in columns.items()}

    def loss(self, draws: Draws, rounded: bool = False) -> Tensor:
        own = self._encode(draws, rounded)
        if list(draws) == self._whole or len(draws) > len(self._whole):
            return self._batch_loss(own)
        if rounded not in self._columns:
            with torch.no_grad():
                self._columns[rounded] = self._encode(self._whole, rounded)
        whole = self._columns[rounded]
        require_alike([whole, own], "encode")
        index = torch.tensor([self._whole.index(draw) for draw in draws], device=self._device)
        loss = self._batch_loss({name: column.index_copy(0, index, own[name]) for name, column in whole.items()})
        share_of_value = loss.detach() * len(draws) / len(self._whole)
        return loss - loss.detach() + share_of_value

    def _batch_loss(self, columns: dict[str, Tensor]) -> Tensor:
        return _one_number(cast(HasBatchLoss, self.task).batch_loss(columns), "batch_loss")
