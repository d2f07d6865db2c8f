"""A loss over the rows of a whole update, with the activations of one micro-batch (GradCache, Gao et al., 2021).

All micro-batches but the first are encoded with no graph. The first is encoded with one, and then the ranks join their
rows, and each takes `batch_loss` and its gradient for every row. Each micro-batch sends its own rows' gradients back,
the others after a second forward with the same masks.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.mesh import DATA, Mesh
from gacc.launcher.engine.backward import leaves
from gacc.launcher.errors import InputError
from gacc.launcher.io.trace import phase
from gacc.launcher.model import blocks, rows
from gacc.launcher.model.root import Root
from gacc.launcher.strategies.runner import Forward, Runner, call_root
from gacc.launcher.task import has_batch_loss, takes
from gacc.ops.shard import upload

Columns = dict[str, Tensor]


class Inner(Runner, Protocol):
    def train(
        self, micro_batches: Sequence[MicroBatch], weight: Callable[[], Tensor], forward: Forward | None = None
    ) -> dict[int, Tensor]: ...

    def metrics(self, micro_batch: MicroBatch) -> dict[str, Tensor]: ...


class _Encoded(NamedTuple):
    micro_batch: MicroBatch
    outputs: Any


@dataclass
class _Joined:
    """The rows of a whole update."""

    root: Root
    columns: Columns
    row_of: Mapping[int, int]
    """From a sample's place in the update to its row."""
    seed: int
    """That of `batch_loss`'s own draws."""
    loss: Tensor | None = None
    names: set[str] = field(default_factory=set)
    gradients: Columns = field(default_factory=dict)

    def differentiate(self, names: set[str]) -> None:
        """Takes the loss, and again only if a micro-batch has a graph for a column that the earlier ones had not."""
        if self.loss is None or not names <= self.names:
            self.names |= names
            with phase("batch_loss"):
                seed_generators(self.seed, self.root.device)
                self.loss, self.gradients = differentiate(self.root, self.columns, self.names)

    def surrogate(self, micro_batch: MicroBatch, outputs: Columns) -> Tensor:
        self.differentiate(trained(outputs))
        own = [self.row_of[place] for place in micro_batch.places] or [0]  # A filler's weight is 0.
        index = upload(own, torch.int64, self.root.device)
        return surrogate(outputs, {name: each[index] for name, each in self.gradients.items()}, self.root.device)


def describe(task: object, samples: int, micro_batches: int) -> dict[str, str]:
    """The plan's line, for an update of that many samples and that many micro-batches a rank."""
    twice = "; each micro-batch but a rank's first is encoded twice" * (micro_batches > 1)
    return {"batch_loss": f"over all {samples:,} samples of an update{twice}"} if has_batch_loss(task) else {}


def trained(columns: Mapping[str, Tensor]) -> set[str]:
    """The columns that have a graph. Labels and weights have none, and `batch_loss` may use them as constants."""
    return {name for name, column in columns.items() if column.requires_grad}


def differentiate(root: Root, columns: Columns, names: Collection[str]) -> tuple[Tensor, Columns]:
    """`batch_loss`, and its gradient for each of the named columns that it depends on."""
    inputs = {name: column.detach().requires_grad_() for name, column in columns.items() if name in names}
    loss = root.batch_loss({name: column.clone() for name, column in (columns | inputs).items()})  # It may change them.
    if not loss.requires_grad:
        return loss, {}
    if others := leaves(loss)[0].keys() - set(map(id, inputs.values())):
        for name in (name for name, parameter in root.model.named_parameters() if id(parameter) in others):
            raise InputError(
                f"The task's batch_loss uses the parameter {name}. Return it from `encode` as a column instead, as in "
                "parameter.expand(samples), and read it from `outputs`."
            )
    gradients = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)
    return loss.detach(), {name: each for name, each in zip(inputs, gradients, strict=True) if each is not None}


def surrogate(columns: Mapping[str, Tensor], gradients: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """A number whose gradient for each column is the given one."""
    terms = ((columns[name].to(device) * x.conj()).sum().real for name, x in gradients.items())
    return sum(terms, torch.zeros((), device=device))


class BatchLoss:
    """The runner of a task with `encode` and `batch_loss`, around that of the rank or of its pipeline stage."""

    def __init__(self, root: Root, inner: Inner, mesh: Mesh) -> None:
        self._root, self._inner, self._device = root, inner, mesh.world.device
        self._group, self._hosts = mesh.group(*DATA), mesh.hosts(*DATA)
        self._has_rows = mesh.group("pipeline").rank == mesh.size("pipeline") - 1
        """Whether this rank runs the end of the model."""
        self._reports = self._has_rows and self._group.rank == 0
        self._method = "encode" if root.stage is None or (self._has_rows and takes(root.stage, "encode", 2)) else "loss"

    def train(self, micro_batches: Sequence[MicroBatch], weight: Callable[[], Tensor]) -> dict[int, Tensor]:
        with phase("encode"), blocks.undisturbed(self._root.model):
            later = self._encode(micro_batches[1:])
        found: list[_Joined | None] = []

        def forward(micro_batch: MicroBatch, hidden: Tensor | None) -> Any:
            self._seed(micro_batch)
            outputs = call_root(self._root, micro_batch, self._method, hidden)
            if not self._has_rows:
                return outputs
            if not found:
                found.append(self._join([_Encoded(micro_batch, outputs), *later], micro_batches))
            return found[0].surrogate(micro_batch, outputs) if found[0] else torch.zeros((), device=self._device)

        if self._has_rows and micro_batches[0].batch is None:
            found.append(self._join(later, micro_batches))
            if found[0]:
                found[0].differentiate(set())
        self._inner.train(micro_batches, weight, forward)
        return {0: found[0].loss} if self._reports and found[0] and found[0].loss is not None else {}

    def evaluate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """The metrics alone: the loss is that of `evaluate_together`."""
        if micro_batch.batch is None:
            return {}
        sums = self._inner.metrics(micro_batch)
        is_counted = self._has_rows and not micro_batch.filler
        return {"eval_loss": torch.zeros((), device=self._device), **sums} if is_counted else {}

    def evaluate_together(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        encoded = self._encode(micro_batches)
        if not (self._has_rows and (joined := self._join(encoded, micro_batches)) and self._reports):
            return {}
        seed_generators(joined.seed, self._device)
        return {"eval_loss": self._root.batch_loss(joined.columns)}

    def call(self, micro_batch: MicroBatch, method: str) -> Any:
        return self._inner.call(micro_batch, method)

    def _seed(self, micro_batch: MicroBatch) -> None:
        """Makes both forwards of a micro-batch draw the same numbers, where those are not keyed."""
        seed_generators(order.seed_of(*micro_batch.seeds[:1], 1), self._device)

    @torch.no_grad()
    def _encode(self, micro_batches: Sequence[MicroBatch]) -> list[_Encoded]:
        encoded = []
        for micro_batch in (each for each in micro_batches if each.batch is not None):
            self._seed(micro_batch)
            outputs = self._inner.call(micro_batch, self._method)
            # A view, such as each row's first token, would keep all that it is a part of.
            encoded.append(_Encoded(micro_batch, tree_map_only(Tensor, Tensor.clone, outputs)))
        return encoded

    @torch.no_grad()
    def _join(self, encoded: Sequence[_Encoded], micro_batches: Sequence[MicroBatch]) -> _Joined | None:
        """All the ranks' rows, in the update's order. None if some samples could not be read.

        The hosts tell each other the places and the shapes, so no device is waited for.
        """
        real, own, error = [each for each in encoded if not each.micro_batch.filler], [], None
        try:
            own = [rows.as_columns(outputs, len(micro_batch.places), "encode") for micro_batch, outputs in real]
        except InputError as refusal:
            error = refusal
        seeds = {p: seed for each, _ in real for p, seed in zip(each.places, each.seeds, strict=True)}
        shapes = [{name: (tuple(x.shape), rows.widened(x[:0]).dtype) for name, x in columns.items()} for columns in own]
        told = self._hosts.gather((error, any(each.fault for each in micro_batches), seeds, shapes))
        errors, faults, all_seeds, all_shapes = zip(*told, strict=True)
        for refused in filter(None, errors):
            raise refused
        if any(faults) or not any(all_shapes):
            return None
        likes = [
            {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in each.items()}
            for each in itertools.chain(*all_shapes)
        ]
        rows.require_alike(likes, "encode")
        seed_at = {place: seed for each in all_seeds for place, seed in each.items()}
        row_of = {place: row for row, place in enumerate(sorted(seed_at))}
        index, columns = upload([row_of[place] for place in seeds], torch.int64, self._device), {}
        for name, like in likes[0].items():  # Each rank fills its own rows, so the sum has them all, exactly.
            summed = like.dtype if like.is_floating_point() or like.is_complex() else torch.int64
            column = torch.zeros(len(row_of), *like.shape[1:], dtype=summed, device=self._device)
            if own:
                column.index_copy_(0, index, torch.cat([each[name].to(column) for each in own]))
            self._group.all_reduce(column).wait()
            columns[name] = column.to(like.dtype)
        return _Joined(self._root, columns, row_of, order.seed_of(seed_at[min(seed_at)]))
