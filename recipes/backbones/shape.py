"""Everything that fixes the tensors and the arithmetic of a BERT or a GPT."""

from dataclasses import dataclass

from gacc.launcher.errors import InputError
from gacc.recipes.settings import SIZES, Model


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    inner: int
    """The width inside the feed-forward sublayer."""
    vocab_size: int
    positions: int
    dropout: float
    norm_eps: float
    activation: str = "gelu"
    bias: bool = True
    types: int = 2
    """The number of BERT's segment embeddings."""
    attention_dropout: float | None = None
    embedding_dropout: float | None = None
    head_dropout: float | None = None
    """This rate and the two above are the same as `dropout` where they are None."""

    def __post_init__(self) -> None:
        if self.hidden % self.heads:
            raise InputError(
                f"model.heads={self.heads} does not divide model.hidden={self.hidden}. "
                "Make model.hidden a multiple of model.heads."
            )

    def rate(self, name: str) -> float:
        value: float | None = getattr(self, name)
        return self.dropout if value is None else value

    def block_flops(self, keys: float, share: float = 1.0) -> float:
        """A block's forward and backward FLOPs for one token.

        A query sees `keys` keys, and `share` of the rows are computed.
        """
        rest = self.hidden + 2 * self.inner + 2 * keys
        return 6 * self.hidden * (3 * self.hidden + share * rest)


def from_keys(keys: Model, vocab_size: int, positions: int, norm_eps: float, bias: bool = True) -> Shape:
    """The shape of a model that starts from random weights."""
    hidden, heads = keys.hidden or 128, keys.heads or 2
    if keys.kv_heads not in (None, heads):
        raise InputError(
            f"model.kv_heads={keys.kv_heads}, but a BERT or a GPT has keys and values for all its {heads} heads. "
            "Leave it out, or use +recipe=llama."
        )
    dropout = 0.1 if keys.dropout is None else keys.dropout
    inner = keys.ffn or 4 * hidden
    return Shape(keys.layers or 2, hidden, heads, inner, vocab_size, positions, dropout, norm_eps, bias=bias)


def require_agreement(keys: Model, *sizes: int | None) -> None:
    """Refuses `model` keys that differ from the sizes in the files of `model.pretrained`, in the order of `SIZES`."""
    for name, found in zip(SIZES, sizes, strict=True):
        if (asked := getattr(keys, name)) not in (None, found):
            raise InputError(
                f"model.{name}={asked}, but model.pretrained={keys.pretrained} has {found or 'no such setting'}. "
                f"The shape comes from its files: leave model.{name} out, or set it to null."
            )


def require_room(seq_len: int, positions: int, name: str | None) -> None:
    if seq_len > positions:
        raise InputError(
            f"data.seq_len={seq_len}, but model.pretrained={name} has {positions} positions. Use {positions} or less."
        )
