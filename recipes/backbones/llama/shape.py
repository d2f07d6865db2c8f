"""Everything that fixes the tensors and the arithmetic of a Llama."""

from dataclasses import dataclass

from gacc.launcher.errors import InputError
from gacc.ops.layout import round_up
from gacc.recipes.backbones.llama.rope import Rope
from gacc.recipes.settings import Model

ROPE_THETA = 500_000.0
"""Llama 3's."""
UNTIED_FROM = 4096
"""The width from which a new model has a head of its own, as in the Llama 3 and Qwen3 series."""


@dataclass(frozen=True)
class Shape:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab_size: int
    positions: int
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

    @property
    def layers(self) -> int:
        return len(self.sliding)

    def block_flops(self, length: int) -> float:
        """The mean block's forward and backward FLOPs for one token, in rows of `length`."""
        window = min(self.window or length, length)
        seen = {False: (length + 1) / 2, True: window - window * (window - 1) / (2 * length)}
        keys = sum(seen[slides] for slides in self.sliding) / self.layers
        weights = self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.ffn)
        return 6 * weights + 12 * self.heads * self.head_dim * keys

    def head_flops(self) -> float:
        return 6 * self.hidden * self.vocab_size


def from_keys(keys: Model, vocab_size: int, seq_len: int, tied: bool | None, rope_theta: float | None) -> Shape:
    """The shape of a model with no `model.pretrained`."""
    hidden, heads = keys.hidden or 128, keys.heads or 2
    if hidden % (2 * heads):
        raise InputError(
            f"model.hidden={hidden} and model.heads={heads} give heads of width {hidden / heads:g}, and rotary "
            "positions turn pairs. Make model.hidden a multiple of 2 x model.heads."
        )
    if heads % (kv_heads := keys.kv_heads or heads):
        raise InputError(f"model.kv_heads={kv_heads} does not divide model.heads={heads}. Change one of them.")
    return Shape(
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=hidden // heads,
        ffn=keys.ffn or round_up(8 * hidden // 3, 64),
        vocab_size=vocab_size,
        positions=max(seq_len, 2048),
        rope=Rope(rope_theta=rope_theta or ROPE_THETA),
        tied=hidden < UNTIED_FROM if tied is None else tied,
        sliding=(False,) * (keys.layers or 2),
        dropout=keys.dropout or 0.0,
    )
