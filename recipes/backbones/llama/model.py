"""A Llama (Touvron et al., 2023): pre-norm blocks with RMSNorm, rotary positions, grouped-query attention and SwiGLU.

Parameters have the names that `transformers` gives them, so files load and export with no renaming.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gacc.ops import fused
from gacc.recipes.backbones.attention import Packing, Visibility, attend
from gacc.recipes.backbones.layers import pick
from gacc.recipes.backbones.llama.shape import Shape


class Context(NamedTuple):
    """Where a batch's tokens stand and which may see each other. A forward makes one, which all its blocks share."""

    cos: Tensor
    sin: Tensor
    full: Visibility
    sliding: Visibility

    @classmethod
    def of(cls, hidden: Tensor, shape: Shape, packing: Packing | None = None) -> "Context":
        """The context of `hidden` [batch, length, width]. With no `packing`, each row is one sequence."""
        positions = torch.arange(hidden.size(1), device=hidden.device) if packing is None else packing.positions[0]
        sliding = Visibility.of(hidden, packing, shape.window if any(shape.sliding) else None)
        return cls(*shape.rope.table(positions, shape.head_dim), Visibility(packing), sliding)


class Attention(nn.Module):
    def __init__(self, shape: Shape, slides: bool) -> None:
        super().__init__()
        self.head_dim, self.dropout, self.slides = shape.head_dim, shape.dropout, slides
        self.q_proj = nn.Linear(shape.hidden, shape.heads * shape.head_dim, shape.qkv_bias)
        self.k_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.v_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.hidden, shape.output_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None

    def forward(self, hidden: Tensor, context: Context, positions: Tensor | None = None) -> Tensor:
        projected = fused.linears(hidden, self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (each.unflatten(-1, (-1, self.head_dim)) for each in projected)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = fused.rms_norm(query, self.q_norm), fused.rms_norm(key, self.k_norm)
        query, key = fused.rotary(query, key, context.cos, context.sin)
        visible = context.sliding if self.slides else context.full
        mixed = attend(query, key, value, visible, self.dropout if self.training else 0.0)
        out: Tensor = self.o_proj(pick(mixed.flatten(2), positions))
        return out


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.ffn, shape.mlp_bias)
        self.up_proj = nn.Linear(shape.hidden, shape.ffn, shape.mlp_bias)
        self.down_proj = nn.Linear(shape.ffn, shape.hidden, shape.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        out: Tensor = self.down_proj(fused.swiglu(*fused.linears(hidden, self.gate_proj, self.up_proj)))
        return out


class Block(nn.Module):
    def __init__(self, shape: Shape, slides: bool) -> None:
        super().__init__()
        # In the order of use, since buckets follow the reverse of it.
        self.input_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.self_attn = Attention(shape, slides)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.mlp = Mlp(shape)

    def forward(self, hidden: Tensor, context: Context, positions: Tensor | None = None) -> Tensor:
        """With `positions`, all that follows attention is computed only there."""
        hidden, normed = fused.add_rms_norm(hidden, None, self.input_layernorm)
        attended = self.self_attn(normed, context, positions)
        hidden, normed = fused.add_rms_norm(attended, pick(hidden, positions), self.post_attention_layernorm)
        out: Tensor = hidden + self.mlp(normed)
        return out


def through(
    blocks: Iterable[nn.Module], hidden: Tensor, shape: Shape, packing: Packing | None, positions: Tensor | None
) -> Tensor:
    """The states after `blocks`, at `positions` or at every token."""
    context, (*early, last) = Context.of(hidden, shape, packing), blocks
    for block in early:
        hidden = block(hidden, context)
    out: Tensor = last(hidden, context) if positions is None else last(hidden, context, positions)
    return out


def accuracy(hidden: Tensor, head: nn.Linear, labels: Tensor) -> dict[str, Tensor]:
    return {"accuracy": (fused.linear_argmax(hidden, head) == labels).sum()}


class Body(nn.Module):
    """The model without its head: from token ids to their final, normed states."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.hidden, shape.padding_idx)
        self.layers = nn.ModuleList(Block(shape, slides) for slides in shape.sliding)
        self.norm = nn.RMSNorm(shape.hidden, shape.norm_eps)

    def forward(self, tokens: Tensor, packing: Packing | None = None, positions: Tensor | None = None) -> Tensor:
        hidden = through(self.layers, self.embed_tokens(tokens), self.shape, packing, positions)
        return fused.rms_norm(hidden, self.norm)


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.model = Body(shape)
        self.lm_head = nn.Linear(shape.hidden, shape.vocab_size, bias=False)
        if shape.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def get_input_embeddings(self) -> nn.Embedding:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        packing: Packing | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Logits at `positions` or at every token; with `labels`, the summed loss."""
        hidden = self.model(tokens, packing, positions)
        return self.lm_head(hidden) if labels is None else fused.linear_cross_entropy(hidden, self.lm_head, labels)
