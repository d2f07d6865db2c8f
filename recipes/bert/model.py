"""BERT (Devlin et al., 2018): embeddings, post-norm blocks and a masked-LM head with a tied decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gacc.launcher.config.schema import Model
from gacc.recipes.layers import FeedForward, SelfAttention, pick

NORM_EPS = 1e-12
INIT_STD = 0.02
MAX_POSITIONS = 512


class Embeddings(nn.Module):
    def __init__(self, shape: Model, vocab_size: int, max_positions: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, shape.hidden)
        self.positions = nn.Embedding(max_positions, shape.hidden)
        self.types = nn.Embedding(2, shape.hidden)
        self.norm = nn.LayerNorm(shape.hidden, NORM_EPS)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, tokens: Tensor, types: Tensor | None = None) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        if types is None:
            types = tokens.new_zeros(1)
        hidden = self.tokens(tokens) + (self.positions(positions) + self.types(types))
        out: Tensor = self.dropout(self.norm(hidden))
        return out


class Block(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.attention = SelfAttention(shape.hidden, shape.heads, shape.dropout)
        self.attention_norm = nn.LayerNorm(shape.hidden, NORM_EPS)
        self.feed_forward = FeedForward(shape.hidden)
        self.feed_forward_norm = nn.LayerNorm(shape.hidden, NORM_EPS)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, hidden: Tensor, positions: Tensor | None = None) -> Tensor:
        """With `positions` [batch, k], computes and returns only those rows."""
        attended = self.dropout(self.attention(hidden, positions))
        hidden = self.attention_norm(pick(hidden, positions) + attended)
        out: Tensor = self.feed_forward_norm(hidden + self.dropout(self.feed_forward(hidden)))
        return out


class Head(nn.Module):
    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__()
        self.transform = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.decoder = nn.Linear(width, vocab_size)

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.decoder(self.norm(F.gelu(self.transform(hidden))))
        return logits


class Bert(nn.Module):
    def __init__(self, shape: Model, vocab_size: int, max_positions: int = MAX_POSITIONS) -> None:
        super().__init__()
        self.embeddings = Embeddings(shape, vocab_size, max_positions)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = Head(shape.hidden, vocab_size)
        self.head.decoder.weight = self.embeddings.tokens.weight
        self.apply(_initialise)

    def forward(self, tokens: Tensor, positions: Tensor | None = None, types: Tensor | None = None) -> Tensor:
        """Logits [batch, k, vocabulary] at `positions` [batch, k], or at every token for None."""
        hidden = self.embeddings(tokens, types)
        *early, last = self.blocks
        for block in early:
            hidden = block(hidden)
        logits: Tensor = self.head(last(hidden, positions))
        return logits


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=INIT_STD)
    if isinstance(module, nn.Linear):
        nn.init.zeros_(module.bias)
