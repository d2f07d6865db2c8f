"""The sizes and settings that fix the tensors and the arithmetic of a native model."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gacc.launcher.errors import InputError
from gacc.recipes.settings import SIZES, Model

LAYERS = 2
HIDDEN = 128
HEADS = 2
"""These three are the sizes of a new model whose keys set none."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What all the families have. Each adds its own settings in a subclass."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """The width inside the feed-forward sublayer."""
    vocab_size: int
    positions: int
    dropout: float
    norm_eps: float

    ffn_matrices: ClassVar[int] = 2

    @property
    def longest_sequence(self) -> int:
        return self.positions

    def block_flops(self, keys: float, computed: float = 1.0) -> float:
        """A block's forward and backward FLOPs for one token.

        A query sees `keys` keys. After the queries, keys and values, only the share `computed` of the tokens go on.
        """
        projections = self.hidden * (self.heads + 2 * self.kv_heads) * self.head_dim
        attention = self.heads * self.head_dim * (self.hidden + 2 * keys)
        feed_forward = self.ffn_matrices * self.hidden * self.ffn
        return 6 * (projections + computed * (attention + feed_forward))


@dataclass(frozen=True, kw_only=True)
class LayerNormShape(Shape):
    """A BERT or a GPT: LayerNorm, learnt positions, and keys and values for every head."""

    activation: str = "gelu"
    bias: bool = True
    types: int = 2
    """The number of BERT's segment embeddings."""
    attention_dropout: float | None = None
    embedding_dropout: float | None = None
    head_dropout: float | None = None
    """This rate and the two above are the same as `dropout` where they are None."""

    @classmethod
    def of(cls, *, hidden: int, heads: int, **settings: Any) -> Self:
        """The shape whose heads share the hidden width equally."""
        if hidden % heads:
            raise InputError(
                f"model.heads={heads} does not divide model.hidden={hidden}. "
                "Make model.hidden a multiple of model.heads."
            )
        return cls(hidden=hidden, heads=heads, kv_heads=heads, head_dim=hidden // heads, **settings)

    @classmethod
    def from_keys(cls, keys: Model, **settings: Any) -> Self:
        """The shape of a model with no `model.pretrained`."""
        hidden = keys.hidden or HIDDEN
        heads = keys.heads or HEADS
        if keys.kv_heads not in (None, heads):
            raise InputError(
                f"model.kv_heads={keys.kv_heads}, but a BERT or a GPT has keys and values for all its {heads} heads. "
                "Leave it out, or use +recipe=llama."
            )
        return cls.of(
            layers=keys.layers or LAYERS,
            hidden=hidden,
            heads=heads,
            ffn=keys.ffn or 4 * hidden,
            dropout=0.1 if keys.dropout is None else keys.dropout,
            **settings,
        )

    def rate(self, name: str) -> float:
        """The dropout rate in the field `name`."""
        value: float | None = getattr(self, name)
        return self.dropout if value is None else value


def require_agreement(keys: Model, *sizes: int | None) -> None:
    """Refuses `model` keys that differ from the sizes in the files of `model.pretrained`, in the order of `SIZES`."""
    for name, found in zip(SIZES, sizes, strict=True):
        asked = getattr(keys, name)
        if asked not in (None, found):
            raise InputError(
                f"model.{name}={asked}, but model.pretrained={keys.pretrained} has {found or 'no such setting'}. "
                f"The shape comes from its files: leave model.{name} out, or set it to null."
            )


def require_room(seq_len: int, positions: int, name: str | None) -> None:
    if seq_len > positions:
        raise InputError(
            f"data.seq_len={seq_len}, but model.pretrained={name} has {positions} positions. Use {positions} or less."
            " A model with rotary positions takes more with model.config.max_position_embeddings."
        )
