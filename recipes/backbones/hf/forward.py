"""One forward of a `transformers` language model, and its `Outputs` at the tokens that are predicted."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch
from gacc.recipes.backbones.hf import head, packing
from gacc.recipes.backbones.outputs import HiddenStates, Outputs, WholeLogits
from gacc.recipes.backbones.rows import pick
from gacc.recipes.data.corpus import Style


@dataclass(frozen=True)
class Forward:
    model: nn.Module
    call: Callable[..., Any]
    """Runs the model on the arguments of its `forward`."""
    style: Style
    refused: Callable[[str], InputError]

    def logits(self, batch: Batch) -> Tensor:
        return self._picked(self.call(**packing.inputs(batch)).logits, batch)

    def outputs(self, batch: Batch, may_skip_head: bool) -> Outputs:
        plain_head = head.plain_head(self.model) if may_skip_head else None
        return self._run_whole(batch) if plain_head is None else self._run_up_to(plain_head, batch)

    def _run_up_to(self, plain_head: nn.Linear, batch: Batch) -> Outputs:
        """Runs the model short of its head, unless it does more with its logits than scale or cap them."""
        with head.postponed(plain_head), head.recording_hidden(self.model) as recorded:
            logits = self.call(**packing.inputs(batch)).logits
        if isinstance(logits, head.PendingLogits):
            if logits.computed is None and logits.hidden.shape[:-1] == batch["tokens"].shape:
                return HiddenStates(pick(logits.hidden, batch.get("predict_indices")), logits.head, logits.scaling)
            logits = logits.compute()
        return _whole_logits(self._picked(logits, batch), recorded, batch)

    def _run_whole(self, batch: Batch) -> Outputs:
        """Runs the whole model. Where it can, it gives the head only the tokens that are predicted."""
        indices = batch.get("predict_indices")
        with contextlib.ExitStack() as stack:
            recorded = stack.enter_context(head.recording_hidden(self.model))
            narrowing = None
            if indices is not None and indices.dim() == 1:
                narrowing = stack.enter_context(head.narrowed(self.model, batch["tokens"].shape, indices))
            logits = self.call(**packing.inputs(batch)).logits
        is_narrowed = narrowing is not None and narrowing.happened
        return _whole_logits(logits.flatten(0, -2) if is_narrowed else self._picked(logits, batch), recorded, batch)

    def _picked(self, logits: Tensor, batch: Batch) -> Tensor:
        length = batch["tokens"].size(1)
        if self.style == "masked" and logits.size(1) > length:  # Perceiver fills all its positions.
            logits = logits[:, :length]
        if logits.shape[:-1] != batch["tokens"].shape:
            raise self.refused("does not give one row of logits for each token")
        return pick(logits, batch.get("predict_indices"))


def _whole_logits(logits: Tensor, recorded: list[Tensor], batch: Batch) -> WholeLogits:
    if len(recorded) != 1 or recorded[0].shape[:-1] != batch["tokens"].shape:
        return WholeLogits(logits)
    return WholeLogits(logits, hidden=partial(pick, recorded[0], batch.get("predict_indices")))
