"""Predicting the assistant's replies in conversations."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from gacc.launcher.data.parts import flattened
from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.data.chat import tokens as chat_tokens
from gacc.recipes.data.chat.store import Sample
from gacc.recipes.data.corpora import chat_corpus
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.objectives import batches
from gacc.recipes.objectives.objective import Context
from gacc.recipes.objectives.tokens import TokenObjective
from gacc.recipes.settings import Data


class Chat(TokenObjective):
    """A sample is one conversation: a sequence, or `Parts` of several. Only its trained tokens have labels."""

    style = "causal"
    ragged = True

    def open_corpus(self, data: Data, backbone: Backbone) -> Corpus:
        return chat_corpus(data, backbone.run_dir, pretrained_of(backbone), backbone.init_run)

    def length(self, sample: Sample) -> int:
        return sum(len(chat.inputs()) for chat in flattened([sample]))

    def collate(self, samples: list[Sample], seeds: list[int], context: Context) -> Batch:
        chats = flattened(samples)
        rows = [chat.inputs() for chat in chats]
        predicted = [chat.predicting() for chat in chats]
        labels = np.concatenate([chat.trained_labels() for chat in chats])
        # A reply opens wherever a token that is not trained predicts one that is.
        follows_trained = [chat.trained[indices] for chat, indices in zip(chats, predicted, strict=True)]
        opens_reply = np.logical_not(np.concatenate(follows_trained))
        batch = batches.ragged(rows, predicted, pack=not self.pads(context))
        return batch | {"labels": batches.as_tensor(labels), "replies": batches.as_tensor(opens_reply.cumsum() - 1)}

    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        """The longest conversations, with every token trained."""
        longest = context.corpus.data.seq_len - 1
        total = samples * longest
        if tokens is not None:
            total = min(total, max(tokens, longest))
        lengths = [longest] * (total // longest)
        if total % longest and not self.pads(context):
            lengths.append(total % longest)
        chats = [chat_tokens.Chat(np.zeros(n + 1, np.int64), np.arange(n + 1) > 0) for n in lengths]
        return self.collate([*chats], list(range(len(chats))), context)

    def packed_lengths(self, batch: Batch, context: Context) -> Sequence[int] | None:
        return cast(Sequence[int] | None, batch.get("lengths"))


def pretrained_of(backbone: Backbone) -> Pretrained:
    """The model whose tokenizer renders conversations."""
    if backbone.source is None:
        raise InputError(
            "model.pretrained is not set. Name a hub model or a folder, as in "
            "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return backbone.source
