"""GPT-2 (Radford et al., 2019): embeddings, pre-norm causal blocks and a tied decoder."""

import torch
from torch import Tensor, nn

from gacc.launcher.model import dropout
from gacc.ops import fused
from gacc.recipes.backbones import layers
from gacc.recipes.backbones.attention import Packing
from gacc.recipes.backbones.shape import Shape
from gacc.recipes.backbones.stack import Head, Stack

NORM_EPS = 1e-5
POSITIONS = 1024


class Embeddings(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab_size, shape.hidden)
        self.positions = nn.Embedding(shape.positions, shape.hidden)
        self.dropout = nn.Dropout(shape.rate("embedding_dropout"))

    def forward(self, tokens: Tensor, packing: Packing | None = None) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device) if packing is None else packing.positions
        return dropout.apply(self.tokens(tokens) + self.positions(positions), self.dropout)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = layers.layer_norm(shape)
        self.attention = layers.SelfAttention(shape, causal=True)
        self.feed_forward_norm = layers.layer_norm(shape)
        self.feed_forward = layers.FeedForward(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, hidden: Tensor, packing: Packing | None = None) -> Tensor:
        hidden, normed = fused.add_norm(hidden, None, self.attention_norm)
        attended = self.attention(normed, packing=packing)
        hidden, normed = layers.dropout_add_norm(attended, hidden, self.dropout, self.feed_forward_norm)
        return dropout.apply(self.feed_forward(normed), self.dropout, hidden)


class WordHead(Head):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = layers.layer_norm(shape)
        self.decoder = nn.Linear(shape.hidden, shape.vocab_size, bias=False)

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        _, hidden = fused.add_norm(hidden, None, self.norm)
        return self.decoder(hidden) if labels is None else layers.vocabulary_loss(hidden, self.decoder, labels)


class Gpt(Stack):
    def __init__(self, shape: Shape) -> None:
        embeddings, blocks, head = Embeddings(shape), [Block(shape) for _ in range(shape.layers)], WordHead(shape)
        super().__init__(shape, embeddings, blocks, head)
        head.decoder.weight = embeddings.tokens.weight
