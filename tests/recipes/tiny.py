"""A tiny random model of any type that `transformers` has, made by shrinking the type's default config."""

import inspect

import torch
import transformers

from tests.recipes.samples import WORDS, write_tokenizer

POSITIONS = 32
LAYERS = 2

_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim d_embed word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size lru_width attention_hidden_size d_latents "
    "entity_emb_size projection_dim out_hidden_size mm_embed_dim true_hidden_size intra_bottleneck_size "
    "vision_output_dim output_proj_dims block_dim adapter_in_dim adapter_input_size "
    "head_hidden_size",
    64: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim d_inner dff dim_ff "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size feed_forward_size "
    "intermediate_size_mlp expert_ffn_hidden_size mamba_d_ssm dense_intermediate_size",
    2: "num_attention_heads n_head n_heads num_heads attention_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads num_kv_heads kv_n_heads linear_num_key_heads linear_num_value_heads index_n_heads "
    "num_experts_per_tok moe_top_k moe_topk moe_k num_decoder_attention_heads num_encoder_attention_heads "
    "num_global_key_value_heads top_k_experts indexer_n_heads indexer_compress_ratio "
    "swa_num_attention_heads swa_num_key_value_heads",
    16: "head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim kv_lora_rank q_lora_rank "
    "linear_key_head_dim linear_value_head_dim index_head_dim mamba_d_state state_size ssm_state_size global_head_dim "
    "hidden_size_per_layer_input qk_head_dim o_lora_rank indexer_head_dim indexer_budget swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size mamba_chunk_size entity_vocab_size num_latents",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads",
    1: "indexer_kv_heads n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
}
_LAYERS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
_LAYERS += "num_encoder_layers depth num_blocks"
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(
    _LAYERS.split(), LAYERS
)
SIZES |= dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"), POSITIONS)
SIZES |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "decoder_vocab_size"), len(WORDS))
IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 2}
IDS |= {"pad_index": 0, "bos_index": 2, "eos_index": 3}

_NEEDED = ("indexer_n_heads", "indexer_kv_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio")
_NEEDED += (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "vocab_size",
    "n_shared_experts",
)

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_LATENT = {"head_dim": 8}
_AXIAL = {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [4, 4], "attn_layers": ["local", "local"]}
_AXIAL |= {"local_attn_chunk_length": 16, "local_num_chunks_before": 0}
SPECIAL = {
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid"), _MAMBA),
    **dict.fromkeys(("axk1", "longcat_flash", "youtu"), _LATENT),
    **{kind: {"unpadded_vocab_size": len(WORDS)} for kind in ("inkling2_text", "inkling2_loop_text")},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "big_bird": {"attention_probs_dropout_prob": 0.0},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v3": _LATENT | {"v_head_dim": 8},  # Narrower than its keys.
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp"] * 3,
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
    },
    "gemma2": {"attn_logit_softcapping": 0.1},  # Low enough to change such small scores.
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"index_layers": [1], "index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "phimoe": {"router_jitter_noise": 0.0},
    "reformer": _AXIAL,
    "t5": {"decoder_start_token_id": 0},
    "xlnet": {"d_head": 16},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "mamba", "hybrid"],
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
    "zamba2": {"n_mamba_heads": 4, "mamba_headdim": 16, "attention_hidden_size": 64, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a type needs beyond that, where its sizes depend on each other."""


def shrunk(settings):
    layers = next((settings[name] for name in _LAYERS.split() if settings.get(name)), None)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            value = {}
        elif isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = shrunk(value)
        elif name in IDS:
            value = IDS[name]
        elif name in SIZES and ((type(value) is int and value > 0) or (value is None and name in _NEEDED)):
            value = SIZES[name]
        elif isinstance(value, list) and len(value) == layers:  # One entry for each layer: keep two kinds.
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
            value = [SIZES.get(name, each) if type(each) is int else each for each in value]
        small[name] = value
    return small


def config_of(kind, style, **changes):
    make = transformers.CONFIG_MAPPING[kind]
    try:
        settings = shrunk(make().to_dict())
    except Exception:
        settings = {}
    settings |= SPECIAL.get(kind, {}) | changes
    if style == "causal" and "is_decoder" in settings:
        settings["is_decoder"] = True
    if style == "classifier":
        settings |= {"id2label": {0: "disliked", 1: "liked"}, "label2id": {"disliked": 0, "liked": 1}}
    return make.from_dict(settings)


def forward(model, tokens, **more):
    caches = "use_cache" in inspect.signature(model.forward).parameters or hasattr(model.config, "use_cache")
    uncached = {"use_cache": False} if caches else {}
    return model(input_ids=tokens, **uncached, **more, return_dict=True)


def write(folder, kind, auto, style):
    config = config_of(kind, style)
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > 1e8:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():  # Fresh attention is nearly uniform, which would hide mistakes.
            parameter.add_(0.1 * torch.randn_like(parameter))
        for tensor in model.state_dict(keep_vars=True).values():  # And saved buffers, such as a router's biases.
            if not isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.dim() == 1:
                tensor.add_(0.1 * torch.rand_like(tensor))
    model.save_pretrained(folder)
    write_tokenizer(folder, first="[CLS]", last=None if style == "causal" else "[SEP]")
