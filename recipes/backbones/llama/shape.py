"""The sizes and settings of a Llama."""

from dataclasses import dataclass
from typing import Self

from gacc.launcher.errors import InputError
from gacc.ops.layout import round_up
from gacc.recipes.backbones.llama.rope import Rope
from gacc.recipes.backbones.shape import HEADS, HIDDEN, LAYERS, Shape
from gacc.recipes.settings import Model

ROPE_THETA = 500_000.0
"""Llama 3's."""
UNTIED_FROM = 4096
"""The width from which a new model has a head of its own, as in the Llama 3 and Qwen3 series."""


@dataclass(frozen=True, kw_only=True)
class LlamaShape(Shape):
    rope: Rope
    tied: bool
    sliding: tuple[bool, ...]
    """For each layer, whether its attention keeps to `window`."""
    window: int | None = None
    """The keys that a query sees in a sliding layer, its own among them."""
    norm_eps: float = 1e-5
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    dropout: float = 0.0
    """The rate for attention's weights. A Llama drops nothing else."""
    padding_idx: int | None = None
    init_std: float = 0.02

    ffn_matrices = 3

    @classmethod
    def from_keys(cls, keys: Model, vocab_size: int, seq_len: int, tied: bool | None, rope_theta: float | None) -> Self:
        """The shape of a model with no `model.pretrained`."""
        layers = keys.layers or LAYERS
        hidden = keys.hidden or HIDDEN
        heads = keys.heads or HEADS
        kv_heads = keys.kv_heads or heads
        if hidden % (2 * heads):
            raise InputError(
                f"model.hidden={hidden} and model.heads={heads} give heads of width {hidden / heads:g}, and rotary "
                "positions turn pairs. Make model.hidden a multiple of 2 x model.heads."
            )
        if heads % kv_heads:
            raise InputError(f"model.kv_heads={kv_heads} does not divide model.heads={heads}. Change one of them.")
        return cls(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=hidden // heads,
            ffn=keys.ffn or round_up(8 * hidden // 3, 64),
            vocab_size=vocab_size,
            positions=max(seq_len, 2048),
            rope=Rope(rope_theta=rope_theta or ROPE_THETA),
            tied=hidden < UNTIED_FROM if tied is None else tied,
            sliding=(False,) * layers,
            dropout=keys.dropout or 0.0,
        )

    @property
    def longest_sequence(self) -> int:
        return max(self.positions, self.rope.reach())

    def mean_keys(self, length: int) -> float:
        """The keys that the mean query of the mean layer sees, in a sequence of `length` tokens."""
        window = min(self.window or length, length)
        in_full_layer = (length + 1) / 2
        in_sliding_layer = window - window * (window - 1) / (2 * length)
        return sum(in_sliding_layer if slides else in_full_layer for slides in self.sliding) / self.layers
