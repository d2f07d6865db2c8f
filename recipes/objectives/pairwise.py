"""Learning from pairs of a chosen and a rejected reply: DPO, SimPO and ORPO."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gacc.launcher.task import Batch
from gacc.launcher.task.comparing import Figures
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.data.corpora import pair_corpus
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.preferences.store import Pair, shared_lengths
from gacc.recipes.objectives import batches, numbers, replies
from gacc.recipes.objectives.chat import pretrained_of
from gacc.recipes.objectives.objective import Context
from gacc.recipes.objectives.replies import BETA, ReplyObjective
from gacc.recipes.settings import Data

GAMMA = 0.5
_NEARLY_CERTAIN = -1e-12
"""The highest log-probability whose odds are taken, so that they stay finite."""


class Pairwise(ReplyObjective):
    """A sample is a `Pair`. The tensors that its methods take and give are [pairs, 2], with the chosen reply first."""

    shares_prefixes = True

    @abstractmethod
    def rewards(self, log_probs: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def losses(self, log_probs: Tensor, margins: Tensor, batch: Batch) -> Tensor:
        """Each pair's loss, [pairs]. A margin is the chosen reply's reward less the rejected one's."""

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        log_probs = self.log_probs(outputs, batch).view(-1, 2)
        chosen, rejected = self.rewards(log_probs, batch).unbind(1)
        Figures.report(batch, {"chosen": chosen.sum(), "rejected": rejected.sum(), "right": (chosen > rejected).sum()})
        return self.losses(log_probs, chosen - rejected, batch).sum().float()

    def summed_names(self) -> Sequence[str]:
        return "chosen", "rejected", "right"

    def figures(self, means: Mapping[str, float]) -> dict[str, float]:
        return {
            "reward_chosen": means["chosen"],
            "reward_rejected": means["rejected"],
            "reward_margin": means["chosen"] - means["rejected"],
            "reward_accuracy": means["right"],
        }

    def count(self, batch: Batch) -> int:
        return len(batch["reply_lengths"]) // 2

    def open_corpus(self, data: Data, backbone: Backbone) -> Corpus:
        return pair_corpus(data, backbone.run_dir, pretrained_of(backbone), backbone.init_run)

    def length_in(self, sample: Pair, context: Context) -> int:
        chats = [*sample.chosen, *sample.rejected]
        lengths = [len(chat.inputs()) for chat in chats]
        if self.pads(context):
            return len(lengths) * max(lengths)
        return sum(lengths) - (sum(shared_lengths(chats)) if self.shares(context) else 0)

    def collate(self, samples: list[Pair], seeds: list[int], context: Context) -> Batch:
        return self.batch_of(samples, context)

    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        pair = Pair(replies.longest_reply(context), replies.longest_reply(context, token=1))
        count = batches.fitting(samples, tokens, self.length_in(pair, context))
        return self.collate([pair] * count, list(range(count)), context)

    def summary_lines(self, context: Context) -> dict[str, str]:
        if self.shares(context):
            prompt = "computed once for both replies of a pair"
        elif self.pads(context):
            prompt = "computed twice, once for each reply, since packing is off"
        else:
            prompt = f"computed twice, since this model cannot share one: {context.backbone.why_unshared}"
        return super().summary_lines(context) | {"prompt": prompt}


def _per_token(log_probs: Tensor, batch: Batch) -> Tensor:
    return log_probs / batch["reply_lengths"].view(-1, 2)


class Dpo(Pairwise):
    """Direct preference optimisation (Rafailov et al., 2023)."""

    has_reference = True
    replayable = True

    def rewards(self, log_probs: Tensor, batch: Batch) -> Tensor:
        return self.beta * (log_probs - batch["reference"].view(-1, 2))

    def losses(self, log_probs: Tensor, margins: Tensor, batch: Batch) -> Tensor:
        return -F.logsigmoid(margins)

    def summary_lines(self, context: Context) -> dict[str, str]:
        return {"objective": f"DPO, beta {self.beta:g}"} | super().summary_lines(context)


class SimPo(Pairwise):
    """Simple preference optimisation (Meng et al., 2024), which has no reference."""

    replayable = True

    def __init__(self, beta: float = BETA, gamma: float = GAMMA) -> None:
        super().__init__(beta)
        self.gamma = numbers.not_negative(gamma, "gamma")

    def rewards(self, log_probs: Tensor, batch: Batch) -> Tensor:
        return self.beta * _per_token(log_probs, batch)

    def losses(self, log_probs: Tensor, margins: Tensor, batch: Batch) -> Tensor:
        return -F.logsigmoid(margins - self.gamma)

    def summary_lines(self, context: Context) -> dict[str, str]:
        return {"objective": f"SimPO, beta {self.beta:g}, gamma {self.gamma:g}"} | super().summary_lines(context)


class Orpo(Pairwise):
    """Odds ratio preference optimisation (Hong et al., 2024), which has no reference.

    Its cross-entropy is a mean over the update's chosen tokens. So a pair's sum is divided by the mean of their number.
    """

    replayable = True

    def collate(self, samples: list[Pair], seeds: list[int], context: Context) -> Batch:
        return super().collate(samples, seeds, context) | {"update_mean": replies.unknown()}

    def update_sum(self, batch: Batch, log_probs: Callable[[Batch], Tensor | None]) -> float:
        return float(batch["reply_lengths"][::2].sum())

    def rewards(self, log_probs: Tensor, batch: Batch) -> Tensor:
        return self.beta * _per_token(log_probs, batch)

    def losses(self, log_probs: Tensor, margins: Tensor, batch: Batch) -> Tensor:
        means = _per_token(log_probs, batch).clamp(max=_NEARLY_CERTAIN)
        chosen, rejected = (means - torch.log(-torch.expm1(means))).unbind(1)
        return -log_probs[:, 0] / batch["update_mean"] - self.beta * F.logsigmoid(chosen - rejected)

    def summary_lines(self, context: Context) -> dict[str, str]:
        return {"objective": f"ORPO, beta {self.beta:g}"} | super().summary_lines(context)
