"""The size of a model's vocabulary, and the tokens in it that `model.pretrained` never learnt."""

from typing import Any

from torch import nn

from gacc.launcher.task import Vocabulary
from gacc.ops import torch_private
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.hub import adapter_tensors


def size(backbone: Backbone, corpus: Corpus) -> int:
    """The tokenizer's size, or that of `model.pretrained`, which grows if the text has added tokens beyond it."""
    source = backbone.source
    stored = backbone.stored_vocab_size(corpus.data.seq_len)
    if source is None or stored is None:
        return corpus.tokenizer.size
    stored = _with_adapter(backbone, stored)
    if source.resumes:
        return max(source.saved_vocab_size(backbone.run_dir) or 0, stored)
    known = max(source.saved_vocab_size(backbone.init_run) or 0, stored)
    if corpus.tokenizer.has_only_added_tokens_from(known) and corpus.uses_ids_from(known):
        return corpus.tokenizer.size
    return known


def estimated_size(backbone: Backbone, corpus: Corpus) -> int:
    """The size with no text read: no tokenizer is trained, and no vocabulary grows."""
    stored = backbone.stored_vocab_size(corpus.data.seq_len)
    return _with_adapter(backbone, stored) if stored else corpus.vocab_size_hint()


def _with_adapter(backbone: Backbone, stored: int) -> int:
    """The vocabulary that `model.adapter` was trained with, over a base with `stored` tokens."""
    return stored if backbone.source is None else adapter_tensors.vocab_size(backbone.source, stored)


def grown_parameters(backbone: Backbone, corpus: Corpus, model: nn.Module) -> list[str]:
    """The embeddings and the head, if the vocabulary has grown. LoRA trains them whole, or only their new rows."""
    stored = backbone.text_settings().get("vocab_size")
    if not isinstance(stored, int) or corpus.tokenizer.size <= stored:
        return []
    return [name for name, p in model.named_parameters() if p.shape[:1] == (corpus.tokenizer.size,)]


def for_lora(backbone: Backbone, corpus: Corpus, model: Any) -> Vocabulary | None:
    """A causal model's embedding and head, with the tokenizer's added tokens that the text uses."""
    layers = [layer for layer in backbone.token_layers(model) if isinstance(layer, nn.Embedding | nn.Linear)]
    weights = {id(torch_private.own_parameters(layer).get("weight")) for layer in layers}
    tables = {name: p for name, p in model.named_parameters() if id(p) in weights}
    if not tables:
        return None
    backend = corpus.tokenizer.backend
    total = size(backbone, corpus)
    stored = min(backbone.text_settings().get("vocab_size") or total, *map(len, tables.values()))
    used = corpus.trained_ids() | set(corpus.stop_ids())
    suspects = {*corpus.stop_ids(), *(used & backend.get_added_tokens_decoder().keys())}
    if backbone.keys.init == "random" and backbone.init_run is None:  # No row is less learnt than another.
        suspects = set()
    added = {*range(stored, total), *(used & corpus.new_ids())}
    return Vocabulary(list(tables), stored, {id for id in suspects if id < stored}, added, backend.id_to_token)
