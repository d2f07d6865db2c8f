"""A forward in which each rank has a slice of the batch's tokens, under `parallel.context` or `parallel.tensor`.

Its `Outputs` are those of the whole batch, and the same on all those ranks. So an objective need know nothing of it.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.errors import InputError
from gacc.launcher.model import dropout
from gacc.launcher.parallel import exchanges
from gacc.launcher.parallel.dealing import Deal
from gacc.launcher.parallel.groups import Groups, slicing_tokens_of
from gacc.launcher.parallel.tensor import vocabulary
from gacc.launcher.task import Batch
from gacc.ops import fused
from gacc.ops.cross_entropy import UNSCALED, Scaling
from gacc.ops.direct import compute_dtype
from gacc.ops.divergence import Divergence
from gacc.ops.projected_loss import IGNORED
from gacc.recipes.backbones.outputs import HiddenStates, Outputs, WholeLogits
from gacc.recipes.backbones.packing import Packing


def groups_for(model: nn.Module, batch: Batch) -> Groups | None:
    """The ranks that split a batch's tokens. Under a cache each runs them all, since a step has one token a row."""
    return None if "cache" in batch else slicing_tokens_of(model)


@contextlib.contextmanager
def running(groups: Groups, batch: Batch) -> Iterator[Batch]:
    """Encloses a forward, and gives its batch: this rank's `tokens` and `mask`, with the packing of the whole row.

    Rows are padded at their ends until they divide. In a packed row the padding is a sequence of its own.
    """
    tokens = batch["tokens"]
    padding = -tokens.size(1) % groups.tokens.size

    def own(x: Tensor) -> Tensor:
        return exchanges.own_part(groups.tokens, 1, F.pad(x, (0, padding))).contiguous()

    own_batch: dict[str, Any] = {"tokens": own(tokens)}
    if padding or "mask" in batch:
        own_batch["mask"] = own(batch["mask"] if "mask" in batch else torch.ones_like(tokens, dtype=torch.bool))
    packing = Packing.of(batch)
    if packing is not None:
        own_batch |= packing.followed_by(padding).fields()

    parts = [(group.size, group.rank) for group in (groups.context, groups.tokens)]
    with groups.slicing(), dropout.slices(tokens.size(1) + padding, parts):
        yield own_batch


def outputs(groups: Groups, batch: Batch, hidden: Tensor, head: nn.Linear, scaling: Scaling = UNSCALED) -> Outputs:
    """The outputs for a whole batch, from the final hidden states of this rank's tokens."""
    deal = Deal(groups.tokens, batch["tokens"], batch.get("predict_indices"), moves=True)
    rows = deal.own_rows(hidden)
    if vocabulary.is_split(head):
        group = groups.context
        own: Outputs = _SplitVocabulary(groups, rows, head, scaling)
    else:
        group = groups.tokens
        own = HiddenStates(rows, head, scaling)
    dropout.pick(batch["tokens"].shape, exchanges.own_part(group, 0, deal.token_indices))  # For an adapter on the head.
    return _Dealt(group, deal, own)


def outputs_of_logits(groups: Groups, batch: Batch, of_own_tokens: Outputs) -> Outputs:
    """The same for a model that has made all the logits of this rank's tokens. Those stay where they are."""
    deal = Deal(groups.tokens, batch["tokens"], batch.get("predict_indices"), moves=False)
    own = WholeLogits(deal.own_rows(of_own_tokens.logits()), lambda: deal.own_rows(of_own_tokens.hidden))
    return _Dealt(groups.tokens, deal, own)


def _no_head() -> InputError:
    return InputError(
        "task.objective reads `outputs.head`, which parallel.context and parallel.tensor do not give. "
        "Use `logits()` or `log_probs(labels)`, or set both keys to 1."
    )


class _Dealt(Outputs):
    """Joins the outputs of the ranks of `group`, each of which has those of some slots."""

    def __init__(self, group: Group, deal: Deal, own: Outputs) -> None:
        self._group = group
        self._deal = deal
        self._own = own

    def _own_labels(self, labels: Tensor) -> Tensor:
        return exchanges.own_part(self._group, 0, self._deal.by_slot(labels, IGNORED))

    def _joined(self, own: Tensor) -> Tensor:
        return self._deal.by_token(exchanges.share(self._group, own, 0))

    @property
    def hidden(self) -> Tensor:
        return self._joined(self._own.hidden)

    @property
    def head(self) -> nn.Linear:
        raise _no_head()

    def logits(self) -> Tensor:
        return self._joined(self._own.logits())

    def cross_entropy(self, labels: Tensor) -> Tensor:
        return exchanges.total(self._group, self._own.cross_entropy(self._own_labels(labels)))

    def log_probs(self, labels: Tensor) -> Tensor:
        return self._joined(self._own.log_probs(self._own_labels(labels)))

    def argmax(self) -> Tensor:
        return self._joined(self._own.argmax())

    def divergence(self, teacher: Outputs, labels: Tensor, settings: Divergence) -> Tensor:
        if not isinstance(teacher, _Dealt) or type(teacher._own) is not type(self._own):  # Its slots are others.
            return super().divergence(teacher, labels, settings)
        return exchanges.total(self._group, self._own.divergence(teacher._own, self._own_labels(labels), settings))


class _SplitVocabulary(Outputs):
    """The outputs for the slots of all the ranks along `tensor`. Each of those computes its share of their logits."""

    def __init__(self, groups: Groups, own_rows: Tensor, head: nn.Linear, scaling: Scaling) -> None:
        self._groups = groups
        self._own_rows = own_rows
        self._head = head
        self._scaling = scaling

    @cached_property
    def _rows(self) -> Tensor:
        return exchanges.gather(self._groups.tensor, self._own_rows.to(compute_dtype(self._own_rows)), 0)

    @property
    def hidden(self) -> Tensor:
        return exchanges.share(self._groups.tensor, self._own_rows, 0)

    @property
    def head(self) -> nn.Linear:
        raise _no_head()

    def logits(self) -> Tensor:
        with vocabulary.own_logits_only(self._head, self._groups) as share:
            own = self._scaling.apply(self._head(self._rows))
        own = F.pad(own, (0, share.widest - own.size(1)))
        return exchanges.share(self._groups.tensor, own, 1)[:, : share.classes]

    def cross_entropy(self, labels: Tensor) -> Tensor:
        with vocabulary.own_logits_only(self._head, self._groups) as share:
            if fused.fuses_head(self._rows, self._head, labels):
                return fused.linear_cross_entropy(self._rows, self._head, labels, self._scaling, share)
        return WholeLogits(self.logits()).cross_entropy(labels)

    def log_probs(self, labels: Tensor) -> Tensor:
        with vocabulary.own_logits_only(self._head, self._groups) as share:
            if fused.fuses_head(self._rows, self._head, labels):
                return fused.linear_log_probs(self._rows, self._head, labels, self._scaling, share)
        return WholeLogits(self.logits()).log_probs(labels)

    def argmax(self) -> Tensor:
        with vocabulary.own_logits_only(self._head, self._groups) as share:
            return fused.linear_argmax(self._rows, self._head, share)


def kept_whole(modules: Iterable[nn.Module]) -> list[str]:
    """The summary's notes on the modules that tensor parallelism could not split."""
    counts = Counter(type(module).__name__ for module in modules)
    return [f"{count} {kind} modules stay whole, as their NF4 blocks do not divide" for kind, count in counts.items()]
