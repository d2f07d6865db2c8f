"""BERT (Devlin et al., 2018): embeddings, post-norm blocks, and a head for masked words or for labels."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gacc.launcher.model import dropout
from gacc.ops import fused
from gacc.recipes.backbones import layers
from gacc.recipes.backbones.shape import Shape
from gacc.recipes.backbones.stack import Head, Stack

NORM_EPS = 1e-12
POSITIONS = 512

Loss = Callable[[Tensor, Tensor], Tensor]
"""The summed loss of logits and labels."""


class Embeddings(nn.Module):
    """The normalised sum of token, position and type embeddings. With no `types`, every token has the first."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab_size, shape.hidden)
        self.positions = nn.Embedding(shape.positions, shape.hidden)
        self.types = nn.Embedding(shape.types, shape.hidden)
        self.norm = layers.layer_norm(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, tokens: Tensor, types: Tensor | None = None) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        types = tokens.new_zeros(1) if types is None else types
        hidden = self.tokens(tokens) + (self.positions(positions) + self.types(types))
        return dropout.apply(self.norm(hidden), self.dropout)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention = layers.SelfAttention(shape)
        self.attention_norm = layers.layer_norm(shape)
        self.feed_forward = layers.FeedForward(shape)
        self.feed_forward_norm = layers.layer_norm(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(
        self, hidden: Tensor, positions: Tensor | None = None, mask: Tensor | None = None, real: Tensor | None = None
    ) -> Tensor:
        """Computes the block's output at every token, or only at `positions` [batch, k]."""
        attended = self.attention(hidden, positions, mask, real=real)
        if positions is not None:
            hidden = layers.pick(layers.padded(hidden, mask, real), positions)
        _, hidden = layers.dropout_add_norm(attended, hidden, self.dropout, self.attention_norm)
        _, hidden = layers.dropout_add_norm(self.feed_forward(hidden), hidden, self.dropout, self.feed_forward_norm)
        return hidden


class WordHead(Head):
    metric = "masked_accuracy"

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.transform = nn.Linear(shape.hidden, shape.hidden)
        self.activation = shape.activation
        self.norm = layers.layer_norm(shape)
        self.decoder = nn.Linear(shape.hidden, shape.vocab_size)

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        _, hidden = fused.add_norm(layers.ACTIVATIONS[self.activation](hidden, self.transform), None, self.norm)
        return self.decoder(hidden) if labels is None else layers.vocabulary_loss(hidden, self.decoder, labels)


class LabelHead(Head):
    """Classifies a sequence by its first hidden state, which is that of [CLS]."""

    def __init__(self, shape: Shape, classes: int, loss: Loss) -> None:
        super().__init__()
        self.loss = loss
        self.pooler = nn.Linear(shape.hidden, shape.hidden)
        self.dropout = nn.Dropout(shape.rate("head_dropout"))
        self.classifier = nn.Linear(shape.hidden, classes)

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = self.classifier(dropout.apply(self.pooler(hidden[:, 0]).tanh(), self.dropout))
        return logits if labels is None else self.loss(logits, labels)


class Bert(Stack):
    def __init__(self, shape: Shape, classes: int | None = None, loss: Loss = layers.summed_loss) -> None:
        """A masked language model with a tied decoder; with `classes`, a classifier that has that `loss`."""
        embeddings, blocks = Embeddings(shape), [Block(shape) for _ in range(shape.layers)]
        head = WordHead(shape) if classes is None else LabelHead(shape, classes, loss)
        super().__init__(shape, embeddings, blocks, head)
        if isinstance(self.head, WordHead):
            self.head.decoder.weight = embeddings.tokens.weight
