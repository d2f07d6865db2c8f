"""What the objectives that score whole replies share."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.data.chat.tokens import Chat
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.preferences.store import Reply, shared_lengths
from gacc.recipes.objectives import batches, numbers
from gacc.recipes.objectives.objective import Context, Objective

BETA = 0.1


class ReplyObjective(Objective):
    """A sample is one loss term, made of the summed log-probabilities of its replies. Dropout is off."""

    style = "causal"
    ragged = True
    has_dropout = False

    def __init__(self, beta: float = BETA) -> None:
        self.beta = numbers.positive(beta, "beta")

    def corpus(self, data: Any, backbone: Backbone) -> Corpus:
        if backbone.keys.dropout:
            raise InputError(
                f"model.dropout={backbone.keys.dropout:g} is set, and preferences are trained with dropout off. "
                "Leave it out."
            )
        return super().corpus(data, backbone)

    def log_probs(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Each reply's log-probability. It is summed in float64, so that the order of a GPU's sums does not show."""
        of_tokens = outputs.log_probs(batch["labels"]).double()
        return of_tokens.new_zeros(len(batch["reply_lengths"])).index_add(0, batch["replies"], of_tokens)

    def scored_batches(self, batch: Batch) -> Sequence[Batch]:
        return [batch]

    def shares(self, context: Context) -> bool:
        """Whether a sample's prompt is computed once for all its replies."""
        return self.shares_prefixes and not self.pads(context) and context.backbone.why_unshared is None

    def batch_of(self, samples: Sequence[Sequence[Reply]], context: Context) -> Batch:
        """The batch of some samples' replies, which are numbered in that order."""
        replies = list(chain.from_iterable(samples))
        chats = list(chain.from_iterable(replies))
        rows = [chat.inputs() for chat in chats]
        predicted = [chat.predicting() for chat in chats]
        if self.shares(context):
            shared = [shared_lengths(list(chain.from_iterable(sample))) for sample in samples]
            batch = batches.sharing(rows, predicted, list(chain.from_iterable(shared)))
        else:
            batch = batches.ragged(rows, predicted, pack=not self.pads(context))
        lengths = np.array([sum(np.count_nonzero(chat.trained) for chat in reply) for reply in replies])
        batch["labels"] = batches.as_tensor(np.concatenate([chat.trained_labels() for chat in chats]))
        batch["replies"] = batches.as_tensor(np.repeat(np.arange(len(replies)), lengths))
        batch["reply_lengths"] = batches.as_tensor(lengths)
        if self.has_reference:
            keys: Any = list(chain.from_iterable(map(_keys, samples)))  # A list, so that they stay on the host.
            batch["reference_keys"] = keys
            batch["reference"] = unknown(len(replies))
        return batch

    def summary_lines(self, context: Context) -> dict[str, str]:
        if not self.has_reference:
            return {}
        return {"reference": "the model that the run starts from, whose log-probabilities are computed once and kept"}


def unknown(*shape: int) -> Tensor:
    """A field that the launcher fills in. If it does not, the loss is NaN and not a wrong number."""
    return torch.full(shape, math.nan, dtype=torch.float64)


def _keys(sample: Sequence[Reply]) -> Iterator[int]:
    """A key for each reply. It covers the whole sample, whose other replies may change how the model rounds."""
    hashed = hashlib.blake2b(digest_size=8)
    for reply in sample:
        for chat in reply:
            hashed.update(chat.content())
        hashed.update(b"end")
    for number in range(len(sample)):
        own = hashed.copy()
        own.update(bytes([number]))
        yield int.from_bytes(own.digest(), signed=True)


def longest_reply(context: Context, token: int = 0) -> Reply:
    """A made-up reply that fills `data.seq_len`, after a prompt of one token."""
    is_reply = np.arange(context.corpus.data.seq_len) > 0
    return [Chat(is_reply * token, is_reply)]
