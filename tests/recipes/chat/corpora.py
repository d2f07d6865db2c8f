"""A corpus of conversations, and what it trains on."""

import itertools

from gacc.recipes.chat.corpus import ChatCorpus
from gacc.recipes.pretrained.source import Pretrained
from gacc.recipes.settings import Data


def corpus_of(model, path, run=None, **keys):
    """The file is its own evaluation data, so that no row is held out."""
    (model / "config.json").exists() or (model / "config.json").write_text("{}")
    data = Data(**{"path": str(path), "eval_path": str(path), "seq_len": 512, **keys})
    return ChatCorpus(data, run, Pretrained(str(model), run))


def stretches(corpus, chat):
    """The text of each run of trained tokens."""
    runs = itertools.groupby(zip(chat.ids.tolist(), chat.trained, strict=True), lambda pair: pair[1])
    decode = corpus.tokenizer.backend.decode
    return [decode([id for id, _ in run], skip_special_tokens=False) for is_trained, run in runs if is_trained]
