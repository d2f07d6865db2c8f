"""A sentence encoder, trained on pairs: each query is to find its own passage among all those of the update."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoTokenizer

from gacc.launcher.errors import InputError

Batch = dict[str, Any]
Pair = dict[str, str]

SIDES = ("query", "passage")


def parse_pair(line: str, where: str) -> Pair:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{where} is not one JSON object: {error.msg} at column {error.colno}.") from None
    if not isinstance(row, dict) or not all(isinstance(row.get(side), str) for side in SIDES):
        raise InputError(f"{where} needs the texts `query` and `passage`.")
    return {side: row[side] for side in SIDES}


def read_pairs(path: Path) -> list[Pair]:
    """Reads JSON Lines with a `query` and a `passage` on each."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"task.path={path} cannot be read as UTF-8: {error}") from None
    return [parse_pair(line, f"Line {number} of {path}") for number, line in enumerate(lines, 1) if line.strip()]


class Encoder(nn.Module):
    def __init__(self, body: Any, temperature: float) -> None:
        super().__init__()
        self.body = body.train()
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature)))

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        """The mean of each text's hidden states, at length 1."""
        hidden = self.body(**tokens).last_hidden_state.float()
        return F.normalize((hidden * tokens["attention_mask"].unsqueeze(-1)).sum(1), dim=-1)


class Sentences:
    def __init__(self, path: str, pretrained: str, seq_len: int = 128, temperature: float = 0.05) -> None:
        self.pairs, self.pretrained = read_pairs(Path(path)), pretrained
        self.seq_len, self.temperature = seq_len, temperature
        # On the right, so that a token's place, and with it its dropout mask, does not depend on the other texts.
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained, padding_side="right")

    def model(self) -> Encoder:
        return Encoder(AutoModel.from_pretrained(self.pretrained, dtype=torch.float32), self.temperature)

    def outline(self, samples: int) -> tuple[Encoder, Batch]:
        """The model without its weights, and the longest batch, for `gacc plan`."""
        body = AutoModel.from_config(AutoConfig.from_pretrained(self.pretrained))
        ones = torch.ones(samples, self.seq_len, dtype=torch.int64)
        return Encoder(body, self.temperature), {side: {"input_ids": ones, "attention_mask": ones} for side in SIDES}

    def dataset(self, split: str) -> list[Pair]:
        """Every tenth pair is held out."""
        return [pair for index, pair in enumerate(self.pairs) if (index % 10 == 9) == (split == "eval")]

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.pairs).encode()).hexdigest()

    def collate(self, samples: list[Pair], seeds: list[int]) -> Batch:
        options = {"padding": True, "truncation": True, "max_length": self.seq_len, "return_tensors": "pt"}
        return {side: dict(self.tokenizer([pair[side] for pair in samples], **options)) for side in SIDES}

    def count(self, batch: Batch) -> int:
        return len(batch["query"]["input_ids"])

    def encode(self, model: Encoder, batch: Batch) -> dict[str, Tensor]:
        """One row a sample. The learnt temperature reaches `batch_loss` as a column."""
        return {side: model(batch[side]) for side in SIDES} | {"scale": model.log_scale.exp().expand(self.count(batch))}

    def batch_loss(self, outputs: dict[str, Tensor]) -> Tensor:
        """`outputs` has the rows of the whole update, from all micro-batches and ranks."""
        logits = outputs["scale"][:, None] * outputs["query"] @ outputs["passage"].T
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="sum")

    predict = encode

    def score(self, outputs: dict[str, Tensor]) -> dict[str, float]:
        """How often a query's nearest passage, of all that are held out, is its own."""
        nearest = (outputs["query"] @ outputs["passage"].T).argmax(1)
        return {"accuracy": (nearest == torch.arange(len(nearest))).float().mean().item()}

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        model = self.model()
        model.load_state_dict(state)
        model.body.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
