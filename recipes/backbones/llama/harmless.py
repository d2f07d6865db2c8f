"""The keys of a `config.json` that the native model may ignore. With any other, `transformers` builds the model."""

from typing import Any

_RECORDS = """
    _name_or_path name_or_path _commit_hash _from_model_config architectures model_type transformers_version dtype
    torch_dtype is_llama_config transformers.js_config unsloth_version unsloth_fixed
"""
_EXECUTION = """
    use_cache cache_implementation pretraining_tp gradient_checkpointing chunk_size_feed_forward attn_implementation
    _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled return_dict output_attentions
    output_hidden_states torchscript use_bfloat16 tf_legacy_loss is_decoder
"""
_GENERATION = """
    bos_token_id eos_token_id sep_token_id unk_token_id decoder_start_token_id tokenizer_class prefix max_length
    min_length max_new_tokens max_sequence_length do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores return_dict_in_generate
    forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens task_specific_params
"""
_OTHER_HEADS = "id2label label2id num_labels _num_labels problem_type finetuning_task"

_WITH_ANY_VALUE = frozenset(" ".join((_RECORDS, _EXECUTION, _GENERATION, _OTHER_HEADS)).split())

_WITH_THESE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved", "use_mrope"), (False,)),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), (False,)),
    **dict.fromkeys(("sliding_window", "cross_attention_hidden_size"), (None,)),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "is_causal": (True,),
    "pruned_heads": ({},),
}
"""Keys that the native model may have no setting for, each with the values that ask for what it does anyway."""


def is_harmless(key: str, value: Any) -> bool:
    return key in _WITH_ANY_VALUE or value in _WITH_THESE_VALUES.get(key, ())
