"""A Llama in parts, for a pipeline. A stage holds the model's own modules, not copies."""

from itertools import accumulate, pairwise

from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.ops import fused
from gacc.recipes.backbones.attention import Packing
from gacc.recipes.backbones.llama.model import Llama, accuracy, through
from gacc.recipes.backbones.stack import Costs, balance


class Stage(nn.Module):
    """Blocks `start` to `stop`, after the embedding if they are the first."""

    def __init__(self, model: Llama, start: int, stop: int) -> None:
        super().__init__()
        self.shape = model.shape
        self.embed_tokens = model.model.embed_tokens if start == 0 else None
        self.layers = nn.ModuleList(list(model.model.layers)[start:stop])

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return self.encode(hidden, batch, None)

    def encode(self, hidden: Tensor | None, batch: Batch, positions: Tensor | None) -> Tensor:
        if self.embed_tokens is not None:
            hidden = self.embed_tokens(batch["tokens"])
        assert hidden is not None
        return through(self.layers, hidden, self.shape, Packing.of(batch), positions)


class LastStage(Stage):
    def __init__(self, model: Llama, start: int, stop: int) -> None:
        super().__init__(model, start, stop)
        self.norm, self.lm_head = model.model.norm, model.lm_head

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return fused.linear_cross_entropy(self._normed(hidden, batch), self.lm_head, batch["labels"])

    def metrics(self, hidden: Tensor | None, batch: Batch) -> dict[str, Tensor]:
        return accuracy(self._normed(hidden, batch), self.lm_head, batch["labels"])

    def next_tokens(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return fused.linear_argmax(self._normed(hidden, batch), self.lm_head)

    def _normed(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return fused.rms_norm(self.encode(hidden, batch, batch.get("positions")), self.norm)


def split(model: Llama, count: int, length: int, predicted: float) -> list[nn.Module]:
    """`count` stages of about equal work, for rows of `length` tokens of which the share `predicted` reach the head."""
    shape = model.shape
    block = shape.block_flops(length)
    *early, last = pairwise(
        accumulate(balance(shape.layers, count, Costs(block, block, predicted * shape.head_flops())), initial=0)
    )
    return [*(Stage(model, *bounds) for bounds in early), LastStage(model, *last)]
