"""The sublayers of a transformer block.

They hold plain `nn.Linear` modules and call them as modules, so that the engine can write their
gradients straight into its buckets.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional as F

from gacc.launcher.model import dropout
from gacc.launcher.model.first_weights import Start
from gacc.ops import fused
from gacc.recipes.backbones.attention import Packing, Visibility, attend, attention
from gacc.recipes.backbones.shape import Shape

INIT_STD = 0.02

ACTIVATIONS: dict[str, Callable[[Tensor, nn.Linear], Tensor]] = {
    "gelu": fused.linear_gelu,
    "gelu_new": partial(fused.linear_gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(fused.linear_gelu, approximate="tanh"),
    "relu": lambda x, layer: F.relu(layer(x)),
}
"""A linear layer and the activation after it, by that one's name in a Hugging Face `config.json`."""


def dropout_add_norm(branch: Tensor, residual: Tensor, drop: nn.Dropout, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    """The sum `residual + drop(branch)`, and its norm."""
    mask = dropout.mask(branch, drop)
    return fused.add_norm(drop(branch) if mask is None else branch, residual, norm, mask)


def vocabulary_loss(hidden: Tensor, decoder: nn.Linear, labels: Tensor) -> Tensor:
    """The summed cross-entropy of projecting `hidden` [..., width] onto the vocabulary."""
    return fused.linear_cross_entropy(hidden, decoder, labels)


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum")


def hits(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).sum()


def pick(hidden: Tensor, positions: Tensor | None) -> Tensor:
    """The rows of `hidden` [batch, length, width] at `positions`; all of them for None.

    `positions` is [batch, k], or [k] to count through the whole batch.
    """
    if positions is None:
        return hidden
    if positions.dim() == 1:
        dropout.pick(hidden.shape[:2], positions)
        return hidden.flatten(0, 1).index_select(0, positions)
    return hidden.gather(1, positions.unsqueeze(-1).expand(-1, -1, hidden.size(-1)))


def padded(rows: Tensor, mask: Tensor | None, real: Tensor | None) -> Tensor:
    """`rows` [1, tokens, width] at their `real` places in the shape of `mask`, among zeros. With none, as they are."""
    if mask is None or real is None:
        return rows
    return rows.new_zeros(mask.numel(), rows.size(-1)).index_copy_(0, real, rows.squeeze(0)).view(*mask.shape, -1)


def start(name: str, shape: Sequence[int], std: float = INIT_STD) -> Start:
    """A parameter's first values: normal for a matrix, 0 for a bias, and 1 for a norm's weight."""
    return Normal(0.0, std, validate_args=False) if len(shape) > 1 else float(name.endswith("weight"))


def layer_norm(shape: Shape) -> nn.LayerNorm:
    return nn.LayerNorm(shape.hidden, shape.norm_eps, bias=shape.bias)


class SelfAttention(nn.Module):
    def __init__(self, shape: Shape, causal: bool = False) -> None:
        super().__init__()
        self.heads = shape.heads
        self.dropout = shape.rate("attention_dropout")
        self.causal = causal
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden, shape.bias)
        self.out = nn.Linear(shape.hidden, shape.hidden, shape.bias)

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        packing: Packing | None = None,
        real: Tensor | None = None,
    ) -> Tensor:
        """Attends from every token, or only from those at `positions`.

        `mask` [batch, length] is False at padding, which is never attended to. `packing` is for causal models. With
        `real`, `hidden` has only the tokens at those places, and so does the result if there are no `positions`.
        """
        query, key, value = padded(self.qkv(hidden), mask, real).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)) for part in (pick(query, positions), key, value))
        rate = self.dropout if self.training else 0.0
        if packing is not None:
            mixed = attend(query, key, value, Visibility(packing), rate)
        else:
            query, key, value = (part.transpose(1, 2) for part in (query, key, value))
            visible = None if mask is None else mask[:, None, None, :]
            keyed = dropout.attention_mask((*query.shape[:3], key.size(2)), rate)
            mixed = attention(query, key, value, visible, keyed or rate, self.causal).transpose(1, 2)
        mixed = mixed.flatten(2)
        if real is not None and positions is None:
            mixed = mixed.flatten(0, 1).index_select(0, real)[None]
        out: Tensor = self.out(mixed)
        return out


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.up = nn.Linear(shape.hidden, shape.inner, shape.bias)
        self.activation = shape.activation
        self.down = nn.Linear(shape.inner, shape.hidden, shape.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        out: Tensor = self.down(ACTIVATIONS[self.activation](hidden, self.up))
        return out
