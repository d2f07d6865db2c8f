"""What the tasks on gacc's own BERT and GPT share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.checkpoint.lazy_state import LazyState
from gacc.launcher.model import meta
from gacc.launcher.model.first_weights import Start
from gacc.launcher.task import Batch
from gacc.recipes.backbones import stack
from gacc.recipes.backbones.attention import Packing
from gacc.recipes.backbones.conversion import Format, State
from gacc.recipes.backbones.layers import hits, pick, start
from gacc.recipes.backbones.shape import Shape, require_room
from gacc.recipes.backbones.stack import Costs, Stack
from gacc.recipes.hub import config_file
from gacc.recipes.hub.original import Original, Spelling
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import Joined
from gacc.recipes.task import TextTask

StackT = TypeVar("StackT", bound=Stack)


class NativeTask(TextTask):
    format: ClassVar[Format]
    name: ClassVar[str]
    _stored: Mapping[str, Joined] = MappingProxyType({})

    @abstractmethod
    def new_shape(self, vocab_size: int) -> Shape:
        """The model's shape when `model.pretrained` is not set."""

    @abstractmethod
    def build(self, shape: Shape) -> Stack: ...

    @abstractmethod
    def costs(self, shape: Shape) -> Costs: ...

    @abstractmethod
    def export_settings(self) -> dict[str, Any]:
        """The keys of `config.json` beyond the shape."""

    def shape(self, estimate: bool = False) -> Shape:
        """The model's sizes. With `estimate` no text is read: no tokenizer is trained, and no vocabulary grows."""
        if self.source is None:
            return self.new_shape(self.corpus.vocab_size_hint() if estimate else self.corpus.tokenizer.size)
        shape = self.format.shape(self.source, self.keys)
        require_room(self.data.seq_len, shape.positions, self.source.name)
        return shape if estimate else replace(shape, vocab_size=self.grown(shape.vocab_size))

    def fitted_length(self, source: Pretrained, seq_len: int) -> int:
        return min(seq_len, self.format.shape(source, self.keys).positions)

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
        return self.started(self.build)

    def started(self, make: Callable[[Shape], StackT], new: tuple[str, ...] = ()) -> StackT:
        """The model, to start from `model.pretrained` except where a name starts with one of `new`."""

        def matched() -> StackT:
            shape = self.shape()
            with torch.device("meta"):  # There are no buffers, so not even one tensor need be allocated.
                model = make(shape)
            if self.source:
                self._stored = self.format.match(model, self.source, self.shape(estimate=True).vocab_size, new)
                self.source.save_settings(model.shape.vocab_size)
            return model

        return meta.build(matched, self.initialise)

    def initialise(self, name: str, shape: tuple[int, ...]) -> Start:
        return self._stored.get(name) or self.random_start(name, shape)

    def random_start(self, name: str, shape: tuple[int, ...]) -> Start:
        return start(name, shape)

    def blocks(self, model: Stack) -> list[nn.Module]:
        return list(model.blocks)

    def loss(self, model: Stack, batch: Batch) -> Tensor:
        packing = Packing.of(batch)
        loss: Tensor = (
            model(**batch) if packing is None else model(batch["tokens"], labels=batch["labels"], packing=packing)
        )
        return loss

    def metrics(self, model: Stack, batch: Batch) -> dict[str, Tensor]:
        packed = {"packing": packing} if (packing := Packing.of(batch)) else {}
        logits = model(batch["tokens"], batch.get("positions"), batch.get("mask"), **packed)
        return {model.head.metric: hits(logits, batch["labels"])}

    def next_tokens(self, model: Stack, batch: Batch) -> Tensor:
        return pick(model(batch["tokens"]), batch["positions"]).argmax(-1)

    def flops_per_token(self, model: Stack) -> float:
        costs = self.costs(model.shape)
        return (model.shape.layers - 1) * costs.block + costs.last_block + costs.head

    def stages(self, model: Stack, count: int) -> list[nn.Module]:
        return stack.split(model, count, self.costs(model.shape))

    def export(self, state: State, folder: Path) -> None:
        lazy, shape = LazyState.of(state), self.shape()
        weights, tied = self.format.converted(lazy)
        settings = self.format.config(shape) | self.export_settings()
        if self.format.decoder + ".weight" in weights and not tied:
            settings["tie_word_embeddings"] = False
        if self.source is None:
            weights.without(tied).save(folder)
        else:
            original = Original(self.source)
            stored = self.format.shape(self.source, self.keys.model_copy(update={"dropout": None}))
            vocabulary = stored.vocab_size, shape.vocab_size
            original.completed(weights, tied, self._spelling(original), vocabulary).save(folder)
            inherited = config_file.with_architecture(self.source.config, settings["architectures"][0])
            before = self.format.config(stored) | {"model_type": inherited.get("model_type")}
            settings = inherited | config_file.changes(before, settings)
        config_file.write(folder, settings, lazy.tensors["embeddings.tokens.weight"].like.dtype)
        self.complete_export(folder)

    def keep_source(self, with_weights: bool) -> None:
        self._export().keep(lambda original: self._spelling(original).unused, with_weights)

    def _spelling(self, original: Original) -> Spelling:
        keeps_head = config_file.has_architecture(original.source.config, self.export_settings()["architectures"][0])
        with torch.device("meta"):
            return self.format.spelling(original.names, self.blank_model(), keeps_head)

    def export_adapter(self, adapter: PeftAdapter, folder: Path) -> None:
        form = self.format
        whole = [
            their
            for name in adapter.whole
            for their in ([form.decoder] if name == "head.decoder" else form.their_modules(name))
        ]
        super().export_adapter(
            PeftAdapter(adapter.settings, form.renamed(adapter.tensors), whole, form.transposed), folder
        )
