"""The tensors of `model.adapter`, as the launcher takes them."""

import re

from gacc.launcher.model.peft_start import PeftStart
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import headers_in

_PREFIX = "base_model.model."
_TOKEN_TABLE = re.compile(
    r"(^|\.)(embed_tokens|embed_in|embed_out|wte|word_embeddings|tok_embeddings|lm_head)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)


def peft_start(source: Pretrained) -> PeftStart | None:
    """The adapter that is to go on over `source`, if there is one. Only the header of its file is read."""
    adapter = source.adapter
    if adapter is None:
        return None
    config = adapter.config
    tensors = {}
    for tensor in headers_in(source, adapter.weights()).values():
        tensors[tensor.key.removeprefix(_PREFIX)] = tensor
    return PeftStart(
        name=adapter.name,
        tensors=tensors,
        rank=config.r,
        dropout=config.lora_dropout,
        target_modules=config.target_modules,
        targets_all_matches=config.layers_to_transform is None and not config.exclude_modules,
        target_parameters=config.target_parameters or [],
        modules_to_save=config.modules_to_save or [],
        token_ids=config.trainable_token_indices or [],
        keeps_ties=config.ensure_weight_tying,
    )


def vocab_size(source: Pretrained, stored: int) -> int:
    """The adapter's vocabulary, over a base with `stored` tokens. `peft` saves resized tables."""
    start = peft_start(source)
    if start is None:
        return stored
    sizes = [tensor.shape[0] for name, tensor in start.tensors.items() if _TOKEN_TABLE.search(name) and tensor.shape]
    return max(sizes) if sizes else max([stored, *(id + 1 for id in start.trained_tokens())])
