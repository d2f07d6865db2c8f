"""GPT-2 as `transformers` stores it."""

from gacc.recipes.backbones.conversion import Format

_LAYER = "transformer.h.{}"

ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}

GPT2 = Format(
    model_type="gpt2",
    prefix="transformer.",
    settings={
        "layers": ("n_layer", 12),
        "hidden": ("n_embd", 768),
        "heads": ("n_head", 12),
        "ffn": ("n_inner", None),
        "vocab_size": ("vocab_size", 50257),
        "positions": ("n_positions", 1024),
        "dropout": ("resid_pdrop", 0.1),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "activation": ("activation_function", "gelu_new"),
    },
    other_dropouts={"attention_dropout": "attn_pdrop", "embedding_dropout": "embd_pdrop"},
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True},
    modules={
        "embeddings.tokens": ("transformer.wte",),
        "embeddings.positions": ("transformer.wpe",),
        "blocks.{}.attention_norm": (f"{_LAYER}.ln_1",),
        "blocks.{}.attention.qkv": (f"{_LAYER}.attn.c_attn",),
        "blocks.{}.attention.out": (f"{_LAYER}.attn.c_proj",),
        "blocks.{}.feed_forward_norm": (f"{_LAYER}.ln_2",),
        "blocks.{}.feed_forward.up": (f"{_LAYER}.mlp.c_fc",),
        "blocks.{}.feed_forward.down": (f"{_LAYER}.mlp.c_proj",),
        "head.norm": ("transformer.ln_f",),
    },
    ties={"lm_head.weight": "wte.weight"},
    decoder="lm_head",
    not_a_head=("head.norm",),
    transposed=True,
)
