"""A Llama (Touvron et al., 2023): pre-norm blocks with RMSNorm, rotary positions, grouped-query attention and SwiGLU.

Parameters have the names that `transformers` gives them, so files load and export with no renaming.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from gacc.ops import fused
from gacc.recipes.llama.attention import Context, attend
from gacc.recipes.llama.shape import Shape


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

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        query, key, value = (
            linear(hidden).unflatten(-1, (-1, self.head_dim)) for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            query, key = fused.rms_norm(query, self.q_norm), fused.rms_norm(key, self.k_norm)
        query, key = fused.rotary(query, key, context.cos, context.sin)
        mixed = attend(query, key, value, context, self.slides, self.dropout if self.training else 0.0)
        out: Tensor = self.o_proj(mixed.flatten(2))
        return out


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.ffn, shape.mlp_bias)
        self.up_proj = nn.Linear(shape.hidden, shape.ffn, shape.mlp_bias)
        self.down_proj = nn.Linear(shape.ffn, shape.hidden, shape.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        out: Tensor = self.down_proj(fused.swiglu(self.gate_proj(hidden), self.up_proj(hidden)))
        return out


class Block(nn.Module):
    def __init__(self, shape: Shape, slides: bool) -> None:
        super().__init__()
        # In the order of use, since buckets follow the reverse of it.
        self.input_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.self_attn = Attention(shape, slides)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.mlp = Mlp(shape)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        attended = self.self_attn(fused.rms_norm(hidden, self.input_layernorm), context)
        hidden, normed = fused.add_rms_norm(attended, hidden, self.post_attention_layernorm)
        out: Tensor = hidden + self.mlp(normed)
        return out


def through(blocks: Iterable[nn.Module], hidden: Tensor, shape: Shape) -> Tensor:
    context = Context.of(hidden, shape)
    for block in blocks:
        hidden = block(hidden, context)
    return hidden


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

    def forward(self, tokens: Tensor) -> Tensor:
        return fused.rms_norm(through(self.layers, self.embed_tokens(tokens), self.shape), self.norm)


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.model = Body(shape)
        self.lm_head = nn.Linear(shape.hidden, shape.vocab_size, bias=False)
        if shape.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        """Logits [batch, length, vocabulary]; with `labels`, the summed loss."""
        hidden = self.model(tokens)
        return self.lm_head(hidden) if labels is None else fused.linear_cross_entropy(hidden, self.lm_head, labels)
