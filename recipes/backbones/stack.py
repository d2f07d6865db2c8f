"""A native model as embeddings, blocks and a head, and the stages that a pipeline cuts it into.

docs/objectives.md lists the fields of a batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import dropout
from gacc.launcher.task import Batch
from gacc.recipes.backbones import sliced
from gacc.recipes.backbones.outputs import HiddenStates, Outputs
from gacc.recipes.backbones.rows import padded, pick
from gacc.recipes.backbones.shape import Shape
from gacc.recipes.backbones.stage import Stage

FIELDS = (
    *("predict_indices", "mask", "types", "non_pad_indices", "replies"),
    *("lengths", "shared_lengths", "position_ids", "cu_seqlens", "cache"),
)
"""The fields that a shipped objective's batch or a cache's may have, beside `tokens` and `labels`."""


class Layers(NamedTuple):
    """A model's modules in the order of use. Their names in the model are up to its family."""

    embeddings: nn.Module
    blocks: nn.ModuleList
    top: list[nn.Module]
    """All that follows the last block."""


class Stack(nn.Module, ABC):
    """The base class of native models. A block's forward takes `(hidden, context, predict_indices=None)`."""

    shape: Shape

    @abstractmethod
    def layers(self) -> Layers: ...

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """The first block's input, [batch, length, width]."""

    @abstractmethod
    def context(self, hidden: Tensor, batch: Batch) -> Any:
        """What all the blocks of a forward share, such as which tokens may see each other."""

    @abstractmethod
    def finish(self, hidden: Tensor) -> Tensor:
        """From the last block's output to the input of the output layer."""

    @abstractmethod
    def output_layer(self) -> nn.Linear: ...

    def forward(self, tokens: Tensor, labels: Tensor | None = None, *, project: bool = True, **fields: Any) -> Tensor:
        """The logits, or with `labels` the summed cross-entropy. `fields` are the batch's others.

        Without `project`, it returns the input of the output layer.
        """
        for name in fields:
            if name not in FIELDS:
                raise TypeError(f"The model takes no `{name}`. Valid: tokens, labels, {', '.join(FIELDS)}.")
        batch = {"tokens": tokens, **fields}
        blocks = list(self.layers().blocks)
        hidden = self.finish(self.run_blocks(blocks, self.embed(batch), batch, batch.get("predict_indices")))
        if not project:
            return hidden
        outputs = HiddenStates(hidden, self.output_layer())
        return outputs.logits() if labels is None else outputs.cross_entropy(labels)

    def own_batch(self, batch: Batch) -> AbstractContextManager[Batch]:
        """Encloses a forward, and gives this rank's part of the batch. That is all, unless ranks split the rows."""
        groups = sliced.groups_for(self, batch)
        return nullcontext(batch) if groups is None else sliced.running(groups, batch)

    def outputs(self, final_hidden: Callable[[Batch], Tensor], batch: Batch) -> Outputs:
        """The outputs for a batch, given the way from this rank's part of it to the input of the output layer."""
        with self.own_batch(batch) as own:
            hidden = final_hidden(own)
        groups = sliced.groups_for(self, batch)
        if groups is None:
            return HiddenStates(hidden, self.output_layer())
        return sliced.outputs(groups, batch, hidden, self.output_layer())

    def run_blocks(
        self, blocks: list[nn.Module], hidden: Tensor, batch: Batch, predict_indices: Tensor | None
    ) -> Tensor:
        """The states after `blocks`. The last of them computes only the tokens at `predict_indices`, if given."""
        context = self.context(hidden, batch)
        non_pad_indices = batch.get("non_pad_indices")
        if non_pad_indices is not None:
            hidden = pick(hidden, non_pad_indices)[None]
        for block in blocks[:-1]:
            hidden = block(hidden, context)
        if predict_indices is None:
            hidden = padded(blocks[-1](hidden, context), batch.get("mask"), non_pad_indices)
        else:
            hidden = blocks[-1](hidden, context, predict_indices)
        if non_pad_indices is not None:
            dropout.unpick()
        return hidden


class StackStage(Stage):
    """Blocks `start` to `stop` of a model, with its embeddings or its head at either end."""

    def __init__(self, model: Stack, start: int, stop: int) -> None:
        super().__init__()
        layers = model.layers()
        self.embeddings = layers.embeddings if start == 0 else None
        self.blocks = nn.ModuleList(list(layers.blocks)[start:stop])
        self.top = nn.ModuleList(layers.top if stop == len(layers.blocks) else [])
        # Methods, since the model itself would become a child.
        self._embed = model.embed
        self._run_blocks = model.run_blocks
        self._finish = model.finish
        self._own_batch = model.own_batch
        self._outputs = model.outputs

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        with self._own_batch(batch) as own:
            return self._run(hidden, own, predict_indices=None)

    def outputs(self, hidden: Tensor | None, batch: Batch) -> Outputs:
        return self._outputs(lambda own: self._finish(self._run(hidden, own, own.get("predict_indices"))), batch)

    def _run(self, hidden: Tensor | None, batch: Batch, predict_indices: Tensor | None) -> Tensor:
        if hidden is None:
            hidden = self._embed(batch)
        return self._run_blocks(list(self.blocks), hidden, batch, predict_indices)


class Costs(NamedTuple):
    """Forward and backward FLOPs for one input token. The embeddings only look rows up."""

    block: float
    last_block: float
    head: float


def balance(layers: int, count: int, costs: Costs) -> list[int]:
    """The number of blocks in each stage, chosen so that the costliest stage is as cheap as it can be."""
    if count > layers:
        raise InputError(
            f"pipeline.stages={count}, but the model has {layers} layers and each stage needs one. "
            f"Use pipeline.stages={layers} or fewer, or a deeper model."
        )
    sizes = [1] * count
    loads = [costs.block] * (count - 1) + [costs.last_block + costs.head]
    for _ in range(layers - count):
        # Ties go away from the first stage, which also has the embeddings and the most activations in flight.
        lightest = min(reversed(range(count)), key=loads.__getitem__)
        sizes[lightest] += 1
        loads[lightest] += costs.block
    return sizes


def split(model: Stack, count: int, costs: Costs) -> list[Stage]:
    sizes = balance(len(model.layers().blocks), count, costs)
    return [StackStage(model, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
