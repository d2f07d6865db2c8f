"""Embeddings, blocks and a head: a whole model, or the part of one that a pipeline stage runs.

A batch has `tokens` and `labels`. It may have `positions`, the only rows that the last block and the
head compute, and `mask`, which is False at padding. A causal model's may be packed. An encoder's
may have `types`, which tell the two texts of a pair apart, and `real`, the places at which `mask` is
True, counted through the batch: its blocks then skip the padding.
"""

from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import dropout
from gacc.launcher.task import Batch
from gacc.recipes.backbones.attention import Packing
from gacc.recipes.backbones.layers import hits, padded, pick
from gacc.recipes.backbones.shape import Shape


class Head(nn.Module):
    """A model's output layers: `forward(hidden)` gives logits, and `forward(hidden, labels)` the summed loss."""

    metric = "accuracy"


class Costs(NamedTuple):
    """Forward and backward FLOPs for one input token. The embeddings only look rows up."""

    block: float
    last_block: float
    head: float


def _embed(embeddings: nn.Module, tokens: Tensor, packing: Packing | None, types: Tensor | None) -> Tensor:
    out: Tensor = embeddings(tokens, *(given for given in (packing, types) if given is not None))
    return out


def _through(
    blocks: Iterable[nn.Module],
    hidden: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    packing: Packing | None,
    real: Tensor | None,
) -> Tensor:
    given = {
        name: value for name, value in {"mask": mask, "packing": packing, "real": real}.items() if value is not None
    }
    *early, last = blocks
    hidden = hidden if real is None else pick(hidden, real)[None]
    for block in early:
        hidden = block(hidden, **given)
    out: Tensor = last(hidden, **given) if positions is None else last(hidden, positions, **given)
    if real is not None:
        dropout.unpick()
    return padded(out, mask, real) if positions is None else out


class Stack(nn.Module):
    def __init__(self, shape: Shape, embeddings: nn.Module, blocks: Iterable[nn.Module], head: Head) -> None:
        super().__init__()
        self.shape = shape
        self.embeddings = embeddings
        self.blocks = nn.ModuleList(blocks)
        self.head = head

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        labels: Tensor | None = None,
        packing: Packing | None = None,
        types: Tensor | None = None,
        real: Tensor | None = None,
    ) -> Tensor:
        """Logits [batch, k, classes] at `positions` [batch, k] or at every token; with `labels`, the summed loss."""
        hidden = _embed(self.embeddings, tokens, packing, types)
        out: Tensor = self.head(_through(self.blocks, hidden, positions, mask, packing, real), labels)
        return out


class Stage(nn.Module):
    """Blocks `start` to `stop` of a model. It holds the model's own modules, not copies."""

    def __init__(self, model: Stack, start: int, stop: int) -> None:
        super().__init__()
        self.embeddings = model.embeddings if start == 0 else None
        self.blocks = nn.ModuleList(list(model.blocks)[start:stop])

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return self.encode(hidden, batch, None)

    def encode(self, hidden: Tensor | None, batch: Batch, positions: Tensor | None) -> Tensor:
        packing = Packing.of(batch)
        if self.embeddings is not None:
            hidden = _embed(self.embeddings, batch["tokens"], packing, batch.get("types"))
        assert hidden is not None
        return _through(self.blocks, hidden, positions, batch.get("mask"), packing, batch.get("real"))


class LastStage(Stage):
    def __init__(self, model: Stack, start: int, stop: int) -> None:
        super().__init__(model, start, stop)
        self.head = model.head

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        loss: Tensor = self.head(self.encode(hidden, batch, batch.get("positions")), batch["labels"])
        return loss

    def logits(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        logits: Tensor = self.head(self.encode(hidden, batch, batch.get("positions")))
        return logits

    def metrics(self, hidden: Tensor | None, batch: Batch) -> dict[str, Tensor]:
        return {self.head.metric: hits(self.logits(hidden, batch), batch["labels"])}

    def next_tokens(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        logits: Tensor = self.head(pick(self.encode(hidden, batch, None), batch["positions"]))
        return logits.argmax(-1)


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


def split(
    model: Stack, count: int, costs: Costs, last_stage: Callable[[Stack, int, int], LastStage] = LastStage
) -> list[nn.Module]:
    *early, last = pairwise(accumulate(balance(len(model.blocks), count, costs), initial=0))
    return [*(Stage(model, *bounds) for bounds in early), last_stage(model, *last)]
