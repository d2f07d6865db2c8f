"""A corpus of conversations, and what it trains on."""

import itertools

from gacc.launcher.data.parts import flattened
from gacc.recipes.data.corpora import chat_corpus
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.settings import Data


def corpus_of(model, path, run=None, **keys):
    """The file is its own evaluation data, so that no row is held out."""
    (model / "config.json").exists() or (model / "config.json").write_text("{}")
    data = Data(**{"path": str(path), "eval_path": str(path), "seq_len": 512, **keys})
    return chat_corpus(data, run, Pretrained(str(model), run))


def replies_of(sample):
    """Each run of trained tokens, as the ids before it and the ids to predict."""
    found = []
    for chat in flattened([sample]):
        labels = (chat.ids if chat.labels is None else chat.labels).tolist()
        for is_trained, run in itertools.groupby(range(len(labels)), chat.trained.__getitem__):
            places = list(run)
            if is_trained:
                found.append((chat.ids[: places[0]].tolist(), [labels[place] for place in places]))
    return found


def text_of(corpus, ids):
    return corpus.tokenizer.backend.decode(ids, skip_special_tokens=False)


def stretches(corpus, sample):
    """The text of each run of trained tokens."""
    return [text_of(corpus, reply) for _, reply in replies_of(sample)]
