"""Learning from single replies that are desirable or not: KTO (Ethayarajh et al., 2024)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gacc.launcher.data.previous import WithPrevious
from gacc.launcher.task import Batch
from gacc.launcher.task.comparing import Figures
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.data.chat.tokens import Chat
from gacc.recipes.data.corpora import verdict_corpus
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.preferences.store import Judged
from gacc.recipes.objectives import batches, numbers, replies
from gacc.recipes.objectives.chat import pretrained_of
from gacc.recipes.objectives.objective import Context
from gacc.recipes.objectives.replies import BETA, ReplyObjective
from gacc.recipes.settings import Data

Sample = Judged | WithPrevious


class Kto(ReplyObjective):
    """A reply's reward is measured against a reference point, which is the same for the whole update.

    That is the mean reward of each prompt with the previous sample's reply, or 0 if that is more.
    """

    has_reference = True
    takes_previous = True
    replayable = True

    def __init__(self, beta: float = BETA, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> None:
        super().__init__(beta)
        self.desirable_weight = numbers.not_negative(desirable_weight, "desirable_weight")
        self.undesirable_weight = numbers.not_negative(undesirable_weight, "undesirable_weight")

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        is_desirable = batch["is_desirable"]
        rewards = self.beta * (self.log_probs(outputs, batch) - batch["reference"])
        point = batch["update_mean"].clamp(min=0)
        margins = torch.where(is_desirable, 1, -1) * (rewards - self.beta * point)
        sums = {
            "desirable": is_desirable.sum(),
            "undesirable": (~is_desirable).sum(),
            "chosen": (rewards * is_desirable).sum(),
            "rejected": (rewards * ~is_desirable).sum(),
            "right": (margins > 0).sum(),
            "point": point * len(rewards),
        }
        Figures.report(batch, sums)
        weights = torch.where(is_desirable, self.desirable_weight, self.undesirable_weight)
        return (weights * torch.sigmoid(-margins)).sum().float()

    def update_sum(self, batch: Batch, log_probs: Callable[[Batch], Tensor | None]) -> Tensor | None:
        mismatched = cast(Batch, batch["mismatched"])
        found = log_probs(mismatched)
        return None if found is None else found.sum() - float(mismatched["reference"].sum())

    def summed_names(self) -> Sequence[str]:
        return "desirable", "undesirable", "chosen", "rejected", "right", "point"

    def figures(self, means: Mapping[str, float]) -> dict[str, float]:
        """Replies that all have one label give only that label's reward, and no margin."""
        fields = {}
        if means["desirable"]:
            fields["reward_chosen"] = means["chosen"] / means["desirable"]
        if means["undesirable"]:
            fields["reward_rejected"] = means["rejected"] / means["undesirable"]
        if means["desirable"] and means["undesirable"]:
            fields["reward_margin"] = fields["reward_chosen"] - fields["reward_rejected"]
        return fields | {"reward_accuracy": means["right"], "kl": means["point"]}

    def count(self, batch: Batch) -> int:
        return len(batch["is_desirable"])

    def scored_batches(self, batch: Batch) -> Sequence[Batch]:
        return [batch, cast(Batch, batch["mismatched"])]

    def open_corpus(self, data: Data, backbone: Backbone) -> Corpus:
        return verdict_corpus(data, backbone.run_dir, pretrained_of(backbone), backbone.init_run)

    def length(self, sample: Sample) -> int:
        own, _ = _with_previous(sample)
        return sum(len(chat.inputs()) for chat in own.reply)

    def collate(self, samples: list[Sample], seeds: list[int], context: Context) -> Batch:
        linked = list(map(_with_previous, samples))
        limit = context.corpus.data.seq_len
        mismatched = [_mismatched(own.reply[0], previous.reply[0]).first(limit) for own, previous in linked]
        fields: dict[str, Any] = {
            "is_desirable": torch.tensor([own.is_desirable for own, _ in linked]),
            "mismatched": self.batch_of([[[chat]] for chat in mismatched], context),
            "update_mean": replies.unknown(),
        }
        return self.batch_of([[own.reply] for own, _ in linked], context) | fields

    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        sample = Judged(replies.longest_reply(context), is_desirable=True)
        count = batches.fitting(samples, tokens, self.length(sample))
        return self.collate([sample] * count, list(range(count)), context)

    def summary_lines(self, context: Context) -> dict[str, str]:
        weights = f"weights {self.desirable_weight:g} if desirable and {self.undesirable_weight:g} if not"
        line = f"KTO, beta {self.beta:g}, {weights}; its reference point is that of the whole update"
        return {"objective": line} | super().summary_lines(context)


def _with_previous(sample: Sample) -> tuple[Judged, Judged]:
    """A sample that belongs to no update is its own previous one."""
    return sample if isinstance(sample, WithPrevious) else (sample, sample)


def _mismatched(asked: Chat, answered: Chat) -> Chat:
    """One sequence's prompt with another's reply."""
    prompt = asked.ids[: asked.prompt_length()]
    reply = slice(answered.prompt_length(), None)
    trained = np.concatenate([np.zeros(len(prompt), np.bool_), answered.trained[reply]])
    labels = None if answered.labels is None else np.concatenate([prompt, answered.labels[reply]])
    return Chat(np.concatenate([prompt, answered.ids[reply]]), trained, labels)
