"""A loss over the rows of a whole update, with the activations of one micro-batch (GradCache, Gao et al., 2021).

All micro-batches but the first are encoded with no graph. The first is encoded with one, and then the ranks join their
rows, and each takes `batch_loss` and its gradient for every row. Each micro-batch sends its own rows' gradients back,
the others after a second forward with the same masks.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.mesh import DATA, Mesh
from gacc.launcher.engine.backward import leaves
from gacc.launcher.errors import InputError
from gacc.launcher.io.trace import phase
from gacc.launcher.model import blocks, rows
from gacc.launcher.model.root import Root
from gacc.launcher.model.stage_abilities import StageEncodes
from gacc.launcher.strategies.runner import Inner, call_root
from gacc.launcher.task import has_batch_loss, takes
from gacc.launcher.task.abilities import supports
from gacc.ops.shard import upload
from gacc.ops.torch_private import tree_map_only

Columns = dict[str, Tensor]


class _Encoded(NamedTuple):
    micro_batch: MicroBatch
    outputs: Any


class _Report(NamedTuple):
    """What one rank tells the others of its rows."""

    error: InputError | None
    has_fault: bool
    seeds: dict[int, int]
    """Each sample's seed, by its place in the update, in the order of this rank's rows."""
    shapes: list[dict[str, tuple[tuple[int, ...], torch.dtype]]]
    """For each micro-batch, each column's shape and dtype."""


@dataclass
class _Joined:
    """The rows of a whole update."""

    root: Root
    columns: Columns
    row_of: Mapping[int, int]
    """From a sample's place in the update to its row."""
    seed: int
    """The seed of `batch_loss`'s own draws."""
    loss: Tensor | None = None
    names: set[str] = field(default_factory=set)
    """The columns that the loss has been differentiated for."""
    gradients: Columns = field(default_factory=dict)

    def differentiate(self, names: set[str]) -> None:
        """Takes the loss, and again only if a micro-batch has a graph for a column that the earlier ones had not."""
        if self.loss is not None and names <= self.names:
            return
        self.names |= names
        with phase("batch_loss"):
            seed_generators(self.seed, self.root.device)
            self.loss, self.gradients = differentiate(self.root, self.columns, self.names)

    def surrogate(self, micro_batch: MicroBatch, outputs: Columns) -> Tensor:
        """A number whose backward sends one micro-batch the gradients of its rows."""
        self.differentiate(trained(outputs))
        own_rows = [self.row_of[place] for place in micro_batch.places]
        if not own_rows:  # A filler's weight is 0, so any row will do.
            own_rows = [0]
        index = upload(own_rows, torch.int64, self.root.device)
        own_gradients = {name: gradient[index] for name, gradient in self.gradients.items()}
        return surrogate(outputs, own_gradients, self.root.device)


def describe(task: object, samples: int, micro_batches: int) -> dict[str, str]:
    """The summary's line, for an update of that many samples and that many micro-batches a rank."""
    if not has_batch_loss(task):
        return {}
    line = f"over all {samples:,} samples of an update"
    if micro_batches > 1:
        line += "; each micro-batch but a rank's first is encoded twice"
    return {"batch_loss": line}


def trained(columns: Mapping[str, Tensor]) -> set[str]:
    """The columns that have a graph. Labels and weights have none, and `batch_loss` may use them as constants."""
    return {name for name, column in columns.items() if column.requires_grad}


def differentiate(root: Root, columns: Columns, names: Collection[str]) -> tuple[Tensor, Columns]:
    """`batch_loss`, and its gradient for each of the named columns that it depends on."""
    inputs = {name: column.detach().requires_grad_() for name, column in columns.items() if name in names}
    copies = {name: column.clone() for name, column in (columns | inputs).items()}  # `batch_loss` may change them.
    loss = root.batch_loss(copies)
    if not loss.requires_grad:
        return loss, {}
    _require_no_parameter(root, loss, inputs)
    gradients = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)
    return loss.detach(), {name: each for name, each in zip(inputs, gradients, strict=True) if each is not None}


def _require_no_parameter(root: Root, loss: Tensor, inputs: Columns) -> None:
    """Refuses a `batch_loss` that reads a parameter itself, which would get no gradient from that."""
    reached, _ = leaves(loss)
    others = reached.keys() - {id(column) for column in inputs.values()}
    if not others:
        return
    for name, parameter in root.model.named_parameters():
        if id(parameter) in others:
            raise InputError(
                f"The task's batch_loss uses the parameter {name}. Return it from `encode` as a column instead, as in "
                "parameter.expand(samples), and read it from `outputs`."
            )


def surrogate(columns: Mapping[str, Tensor], gradients: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """A number whose gradient for each column is the given one."""
    total = torch.zeros((), device=device)
    for name, gradient in gradients.items():
        total = total + (columns[name].to(device) * gradient.conj()).sum().real
    return total


class BatchLoss:
    """The runner of a task with `encode` and `batch_loss`, around that of the rank or of its pipeline stage."""

    def __init__(self, root: Root, inner: Inner, mesh: Mesh) -> None:
        self._root = root
        self._inner = inner
        self._device = mesh.world.device
        self._group = mesh.group(*DATA)
        self._hosts = mesh.hosts(*DATA)
        self._has_rows = mesh.group("pipeline").rank == mesh.size("pipeline") - 1
        """Whether this rank runs the end of the model."""
        self._reports = self._has_rows and self._group.rank == 0
        """Whether this rank reports the loss. All those with rows take the same, and it must count once."""
        self._method = self._encoding_method()
        self.example_rows: Columns | None = None
        """The first two rows of the first update, on a rank that has rows. The guard against a mean tries them."""

    def _encoding_method(self) -> str:
        """The method that gives the rows, or the hidden tensor. For a pipeline stage, "loss" means its `forward`."""
        stage_module = self._root.stage
        if stage_module is None:
            return "encode"
        encodes = supports(stage_module, StageEncodes) and takes(stage_module, "encode", 2)
        return "encode" if self._has_rows and encodes else "loss"

    def train(self, micro_batches: Sequence[MicroBatch], weight: Callable[[], Tensor]) -> dict[int, Tensor]:
        with phase("encode"), blocks.undisturbed(self._root.model):
            later = self._encode(micro_batches[1:])

        # The rows are joined once, in the forward of the first micro-batch, which so keeps its graph.
        joined: _Joined | None = None
        has_joined = False
        if self._has_rows and micro_batches[0].batch is None:
            joined = self._join(later, micro_batches)
            has_joined = True
            if joined is not None:
                joined.differentiate(set())

        def forward(micro_batch: MicroBatch, hidden: Tensor | None) -> Any:
            nonlocal joined, has_joined
            self._seed(micro_batch)
            outputs = call_root(self._root, micro_batch, self._method, hidden)
            if not self._has_rows:
                return outputs
            if not has_joined:
                joined = self._join([_Encoded(micro_batch, outputs), *later], micro_batches)
                has_joined = True
            if joined is None:
                return torch.zeros((), device=self._device)
            return joined.surrogate(micro_batch, outputs)

        self._inner.train(micro_batches, weight, forward)
        if joined is None or joined.loss is None:
            return {}
        if self.example_rows is None:
            self.example_rows = {name: column[:2].clone() for name, column in joined.columns.items()}
        return {0: joined.loss} if self._reports else {}

    def evaluate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """The metrics alone: the loss is that of `evaluate_together`."""
        if micro_batch.batch is None:
            return {}
        sums = self._inner.metrics(micro_batch)
        if micro_batch.filler or not self._has_rows:
            return {}
        return {"eval_loss": torch.zeros((), device=self._device), **sums}

    def evaluate_together(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        encoded = self._encode(micro_batches)
        if not self._has_rows:
            return {}
        joined = self._join(encoded, micro_batches)
        if joined is None or not self._reports:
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
        for micro_batch in micro_batches:
            if micro_batch.batch is None:
                continue
            self._seed(micro_batch)
            outputs = self._inner.call(micro_batch, self._method)
            # Copies, since a view, such as of each row's first token, would keep the whole tensor alive.
            encoded.append(_Encoded(micro_batch, tree_map_only(Tensor, Tensor.clone, outputs)))
        return encoded

    @torch.no_grad()
    def _join(self, encoded: Sequence[_Encoded], micro_batches: Sequence[MicroBatch]) -> _Joined | None:
        """All the ranks' rows, in the update's order. None if some samples could not be read.

        The hosts tell each other the places and the shapes, so no device is waited for.
        """
        own, own_report = _checked(encoded, has_fault=any(each.fault for each in micro_batches))
        reports: list[_Report] = self._hosts.gather(own_report)
        for report in reports:
            if report.error is not None:
                raise report.error
        templates = _templates(reports)
        if not templates or any(report.has_fault for report in reports):
            return None
        rows.require_alike(templates, "encode")

        seed_at: dict[int, int] = {}
        for report in reports:
            seed_at |= report.seeds
        row_of = {place: row for row, place in enumerate(sorted(seed_at))}
        own_rows = upload([row_of[place] for place in own_report.seeds], torch.int64, self._device)
        columns = {}
        for name, template in templates[0].items():
            own_values = [each[name] for each in own]
            columns[name] = self._join_column(own_values, own_rows, template, len(row_of))
        return _Joined(self._root, columns, row_of, order.seed_of(seed_at[min(seed_at)]))

    def _join_column(self, own_values: Sequence[Tensor], own_rows: Tensor, template: Tensor, length: int) -> Tensor:
        """One column with all the ranks' rows. Each rank fills its own among zeros, so the sum is exact."""
        is_integer = not (template.is_floating_point() or template.is_complex())
        dtype = torch.int64 if is_integer else template.dtype
        column = torch.zeros(length, *template.shape[1:], dtype=dtype, device=self._device)
        if own_values:
            column.index_copy_(0, own_rows, torch.cat([values.to(column) for values in own_values]))
        self._group.all_reduce(column).wait()
        return column.to(template.dtype)


def _checked(encoded: Sequence[_Encoded], has_fault: bool) -> tuple[list[Columns], _Report]:
    """This rank's columns for each micro-batch, and its report. A refusal goes in that, for all the ranks to raise."""
    own = []
    seeds: dict[int, int] = {}
    shapes = []
    for micro_batch, outputs in encoded:
        if micro_batch.filler:
            continue
        try:
            columns = rows.as_columns(outputs, len(micro_batch.places), "encode")
        except InputError as error:
            return [], _Report(error, has_fault, {}, [])
        own.append(columns)
        seeds.update(zip(micro_batch.places, micro_batch.seeds, strict=True))
        shapes.append({name: (tuple(column.shape), rows.widened_dtype(column)) for name, column in columns.items()})
    return own, _Report(None, has_fault, seeds, shapes)


def _templates(reports: Sequence[_Report]) -> list[Columns]:
    """For each micro-batch of each rank, tensors on the meta device with its columns' shapes and dtypes."""
    templates = []
    for report in reports:
        for shapes in report.shapes:
            columns = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in shapes.items()}
            templates.append(columns)
    return templates
