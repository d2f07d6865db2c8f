"""Cross-entropy where each of some ranks has the logits of a share of the vocabulary, for the same rows.

Between the loss's two passes the ranks exchange two numbers a row: their log-sum-exp, and the label's logit.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.ops.cross_entropy import Passes, Scaling


class Share(NamedTuple):
    """The classes that this rank has."""

    start: int
    widest: int
    """The most that any rank has. Chunks go by it, so that all the ranks make the same."""
    classes: int
    """Those of all the ranks."""
    stack: Callable[[Tensor], Tensor]
    """Takes a tensor of each rank, and returns those of all, as [ranks, ...]."""

    def passes(self, own: Passes) -> Passes:
        """The passes over the whole vocabulary, from those over one rank's logits."""

        def score(logits: Tensor, labels: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
            local = labels - self.start
            is_here = (local >= 0) & (local < logits.size(1))
            log_sums, losses = own.score(logits, torch.where(is_here, local, 0), scaling)
            label_logits = torch.where(is_here, log_sums - losses, 0.0)
            all_log_sums, all_label_logits = self.stack(torch.stack([log_sums, label_logits])).unbind(1)
            log_sums = all_log_sums.logsumexp(0)
            losses = torch.where(labels >= 0, log_sums - all_label_logits.sum(0), 0.0)
            return log_sums, losses.masked_fill_(labels >= self.classes, torch.nan)  # As the kernel gives on one rank.

        def differentiate(logits: Tensor, labels: Tensor, log_sums: Tensor, scale: Tensor, scaling: Scaling) -> None:
            local = torch.where(labels < self.start, self.widest, labels - self.start)  # Past the end, if elsewhere.
            own.differentiate(logits, torch.where(labels < 0, labels, local), log_sums, scale, scaling)

        return Passes(score, differentiate)

    def argmax(self, logits: Tensor) -> Tensor:
        """The first of the largest among all the ranks' logits, for each row."""
        largest, indices = logits.max(1)
        all_largest, all_indices = self.stack(torch.stack([largest.double(), indices.double() + self.start])).unbind(1)
        return all_indices.gather(0, all_largest.argmax(0, keepdim=True))[0].long()
