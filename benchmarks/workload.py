"""The engine workload: one `transformers` BERT that every trainer runs on the same batches."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertConfig, BertForMaskedLM

from gacc.ops import fused

LR = 1e-4
DECAY = 0.01


def decay_groups(model: nn.Module, decay: float = DECAY) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]


@dataclass
class Workload:
    """A gacc Task. Every sample has the same number of labels, so a peer that averages means gets the same loss."""

    layers: int = 4
    hidden: int = 512
    vocabulary: int = 30522
    length: int = 64
    micro_batch: int = 2
    steps: int = 2
    head: Literal["plain", "call", "by hand"] = "call"
    """How the loss is taken: on all the logits, by `fused.linear_cross_entropy`, or on rows picked by their indices."""

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        config = BertConfig(
            vocab_size=self.vocabulary,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            num_attention_heads=max(self.hidden // 64, 1),
            intermediate_size=4 * self.hidden,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        return BertForMaskedLM(config).train()

    def dataset(self, split: str) -> range | None:
        return range(1 << 30) if split == "train" else None

    def collate(self, samples: list[int], seeds: list[int]) -> dict[str, Tensor]:
        draws = [torch.rand(self.length, generator=torch.Generator().manual_seed(sample)) for sample in samples]
        # The ids follow Zipf's law, so that there is something to learn.
        ids = (self.vocabulary ** torch.stack(draws)).long() % self.vocabulary
        chosen = torch.arange(self.length) % 7 == 0
        rows = chosen.repeat(len(samples)).nonzero()[:, 0]
        return {"ids": ids.masked_fill(chosen, 0), "labels": ids.where(chosen, -100), "rows": rows}

    def count(self, batch: dict[str, Tensor]) -> int:
        return int((batch["labels"] >= 0).sum())

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        if self.head == "plain":
            return self.summed(model(input_ids=batch["ids"]).logits, batch["labels"])
        predictions = model.cls.predictions
        hidden = predictions.transform(model.bert(input_ids=batch["ids"]).last_hidden_state)
        if self.head == "call":
            return fused.linear_cross_entropy(hidden, predictions.decoder, batch["labels"])
        rows = batch["rows"]
        logits = predictions.decoder(hidden.flatten(0, 1)[rows])
        return self.summed(logits[None], batch["labels"].flatten()[rows])

    def summed(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(decay_groups(model), LR, fused=True)

    def micro_batches(self, update: int, rank: int, ranks: int) -> list[dict[str, Tensor]]:
        """What gacc gives this rank."""
        first = (update * ranks + rank) * self.steps * self.micro_batch
        starts = range(first, first + self.steps * self.micro_batch, self.micro_batch)
        return [self.collate(list(range(start, start + self.micro_batch)), []) for start in starts]

    def keys(self) -> dict[str, Any]:
        return {
            "task": {"_target_": f"{__name__}.Workload", **vars(self)},
            "data": {"shuffle": False},
            "batch": {"size": "auto"},
            "accumulation": {"steps": self.steps, "micro_batch": self.micro_batch},
        }


def engine_workload(tiny: bool) -> Workload:
    if tiny:
        return Workload(layers=1, hidden=64, vocabulary=100, length=8)
    return Workload()
