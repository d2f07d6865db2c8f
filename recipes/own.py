"""What the tasks on gacc's own BERT and GPT share."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.recipes import stack
from gacc.recipes.base import TextTask
from gacc.recipes.exchange import Format, State
from gacc.recipes.layers import hits
from gacc.recipes.shape import Shape, require_room
from gacc.recipes.stack import Costs, Stack


class OwnTask(TextTask):
    format: ClassVar[Format]
    name: ClassVar[str]

    @abstractmethod
    def new_shape(self, vocab_size: int) -> Shape:
        """The shape without `model.pretrained`."""

    @abstractmethod
    def build(self, shape: Shape) -> Stack: ...

    @abstractmethod
    def costs(self, shape: Shape) -> Costs: ...

    @abstractmethod
    def export_settings(self) -> dict[str, Any]:
        """The keys of `config.json` beyond the shape."""

    def shape(self, estimate: bool = False) -> Shape:
        """With `estimate`, a tokenizer that is yet to be trained is not."""
        if self.source is None:
            return self.new_shape(self.corpus.vocab_size_hint() if estimate else self.corpus.tokenizer.size)
        shape = self.format.shape(self.source, self.keys)
        require_room(self.data.seq_len, shape.positions, self.source.name)
        return shape

    def vocab_size(self) -> int:
        return self.shape().vocab_size

    def title(self) -> str:
        shape = self.shape()
        return f"{self.name}, {shape.layers} layers x {shape.hidden}, {shape.heads} heads"

    def signature(self) -> dict[str, str]:
        return super().signature() | {"model.heads": str(self.shape().heads)}

    def blank_model(self) -> Stack:
        return self.build(self.shape(estimate=True))

    def model(self) -> Stack:
        model = self.build(self.shape())
        if self.source:
            self.format.load(model, self.source)
            self.source.keep_settings()
        return model

    def blocks(self, model: Stack) -> list[nn.Module]:
        return list(model.blocks)

    def loss(self, model: Stack, batch: Batch) -> Tensor:
        loss: Tensor = model(**batch)
        return loss

    def metrics(self, model: Stack, batch: Batch) -> dict[str, Tensor]:
        logits = model(batch["tokens"], batch.get("positions"), batch.get("mask"))
        return {model.head.metric: hits(logits, batch["labels"])}

    def flops_per_token(self, model: Stack) -> float:
        costs = self.costs(model.shape)
        return (model.shape.layers - 1) * costs.block + costs.last_block + costs.head

    def stages(self, model: Stack, count: int) -> list[nn.Module]:
        return stack.split(model, count, self.costs(model.shape))

    def export(self, state: State, folder: Path) -> None:
        config = self.format.config(self.shape()) | self.export_settings()
        self.format.save(state, config, folder)
        self.export_tokenizer(folder, config.get("type_vocab_size", 0))
