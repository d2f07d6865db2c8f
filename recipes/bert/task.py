"""The masked-LM task. There is no next-sentence loss."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from gacc.launcher.config import schema
from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch, Split
from gacc.recipes.bert.masking import mask
from gacc.recipes.bert.model import MAX_POSITIONS, Bert
from gacc.recipes.text.corpus import Tokens, load_corpus

NodeT = TypeVar("NodeT", bound=schema.Node)


class BertTask:
    def __init__(self, model: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        self.shape = shape = _validated(schema.Model, model, "model")
        self.data = _validated(schema.Data, data, "data")
        if shape.hidden % shape.heads:
            raise InputError(
                f"model.heads={shape.heads} does not divide model.hidden={shape.hidden}. "
                "Make model.hidden a multiple of model.heads."
            )
        self.corpus = load_corpus(self.data.path, self.data.seq_len)

    def model(self) -> Bert:
        return Bert(self.shape, self.corpus.vocab_size, max(MAX_POSITIONS, self.data.seq_len))

    def blocks(self, model: Bert) -> list[nn.Module]:
        return list(model.blocks)

    def dataset(self, split: Split) -> list[Tokens] | None:
        rows = self.corpus.train if split == "train" else self.corpus.eval
        return list(rows) or None

    def collate(self, samples: list[Tokens], seeds: list[int]) -> Batch:
        masked = mask(np.stack(samples), seeds, self.corpus.mask_id, self.corpus.ordinary_ids)
        return {name: torch.from_numpy(array) for name, array in masked._asdict().items()}

    def count(self, batch: Batch) -> int:
        return batch["labels"].numel()

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(batch["tokens"], batch["positions"])
        return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), reduction="sum")

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits = model(batch["tokens"], batch["positions"])
        return {"masked_accuracy": (logits.argmax(-1) == batch["labels"]).sum()}

    def describe(self) -> dict[str, str]:
        shape, corpus = self.shape, self.corpus
        lines = {
            "task": f"BERT masked LM, {shape.layers} layers x {shape.hidden}, {shape.heads} heads",
            "text": self.data.path or "demo text (Python's documentation); set data.path to use your own",
            "tokens": f"{len(corpus.train):,} sequences of {self.data.seq_len}, "
            f"{len(corpus.eval):,} held out; WordPiece vocabulary of {corpus.vocab_size:,}",
        }
        if len(corpus.eval):
            lines["baseline"] = f"guessing by token frequency gives eval_loss {corpus.frequency_loss():.4f}"
        return lines


def _validated(node: type[NodeT], values: Mapping[str, Any], name: str) -> NodeT:
    try:
        return node.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join([name, *map(str, first["loc"])])
        keys = ", ".join(node.model_fields)
        raise InputError(f"{key}={first['input']!r}: {first['msg']}. {name} has the keys {keys}.") from None
