"""The sublayers of a transformer block.

They hold plain `nn.Linear` modules and call them as modules, so that the engine can write their
gradients straight into its buckets.
"""

from torch import Tensor, nn
from torch.nn import functional as F


def pick(hidden: Tensor, positions: Tensor | None) -> Tensor:
    """The rows of `hidden` [batch, length, width] at `positions` [batch, k]; all of them for None."""
    if positions is None:
        return hidden
    return hidden.gather(1, positions.unsqueeze(-1).expand(-1, -1, hidden.size(-1)))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, hidden: Tensor, positions: Tensor | None = None) -> Tensor:
        """With `positions`, only those tokens ask; every token still answers."""
        query, key, value = self.qkv(hidden).chunk(3, dim=-1)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (pick(query, positions), key, value)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        out: Tensor = self.down(F.gelu(self.up(hidden)))
        return out
