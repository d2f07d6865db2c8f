"""BERT as `transformers` stores it."""

from gacc.recipes.backbones.conversion import Format

_LAYER = "bert.encoder.layer.{}"

BERT = Format(
    model_type="bert",
    prefix="bert.",
    settings={
        "layers": ("num_hidden_layers", 12),
        "hidden": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "ffn": ("intermediate_size", 3072),
        "vocab_size": ("vocab_size", 30522),
        "positions": ("max_position_embeddings", 512),
        "dropout": ("hidden_dropout_prob", 0.1),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "activation": ("hidden_act", "gelu"),
        "types": ("type_vocab_size", 2),
    },
    other_dropouts={"attention_dropout": "attention_probs_dropout_prob", "head_dropout": "classifier_dropout"},
    fixed={"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True},
    modules={
        "embeddings.tokens": ("bert.embeddings.word_embeddings",),
        "embeddings.positions": ("bert.embeddings.position_embeddings",),
        "embeddings.types": ("bert.embeddings.token_type_embeddings",),
        "embeddings.norm": ("bert.embeddings.LayerNorm",),
        "blocks.{}.attention.qkv": tuple(f"{_LAYER}.attention.self.{part}" for part in ("query", "key", "value")),
        "blocks.{}.attention.out": (f"{_LAYER}.attention.output.dense",),
        "blocks.{}.attention_norm": (f"{_LAYER}.attention.output.LayerNorm",),
        "blocks.{}.feed_forward.up": (f"{_LAYER}.intermediate.dense",),
        "blocks.{}.feed_forward.down": (f"{_LAYER}.output.dense",),
        "blocks.{}.feed_forward_norm": (f"{_LAYER}.output.LayerNorm",),
        "head.transform": ("cls.predictions.transform.dense",),
        "head.norm": ("cls.predictions.transform.LayerNorm",),
        "head.decoder": ("cls.predictions",),
        "head.pooler": ("bert.pooler.dense",),
        "head.classifier": ("classifier",),
    },
    ties={
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    decoder="cls.predictions.decoder",
)
