"""The reference's values and the update's mean, as one plain process works them out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gacc.launcher.model import routing
from gacc.launcher.task import Batch, Task
from gacc.launcher.task.abilities import supports
from gacc.launcher.task.comparing import HasReference, NeedsUpdateMean

Call = Callable[[str, Batch, bool], Any]
"""Runs a method of the task on a batch, in the run's precision or else in fp32."""


class PlainFields:
    def __init__(self, task: Task, model: nn.Module, call: Call) -> None:
        """The model must have its first weights."""
        self._task = task
        self._call = call
        self._trained = [p for p in model.parameters() if p.requires_grad] if supports(task, HasReference) else []
        self._first = [p.detach().to("cpu", copy=True) for p in self._trained]
        self._references: dict[tuple[int, bool], float] = {}
        self._whole: Callable[[], Batch] | None = None
        self._means: dict[bool, Tensor] = {}

    def begin(self, whole: Callable[[], Batch]) -> None:
        """`whole` collates all the samples of an update."""
        self._whole = whole
        self._means = {}

    def add_to(self, batch: Batch, rounded: bool) -> None:
        with torch.no_grad(), routing.recording():
            self._add_references(batch, rounded)
            if supports(self._task, NeedsUpdateMean):
                batch["update_mean"] = self._mean(self._task, rounded)

    def _add_references(self, batch: Batch, rounded: bool) -> None:
        if not supports(self._task, HasReference):
            return
        for scored in self._task.scored_batches(batch):
            keys = [(key, rounded) for key in cast(list[int], scored["reference_keys"])]
            if not all(key in self._references for key in keys):
                with self._first_weights():
                    values = self._call("log_probs", scored, rounded).tolist()
                self._references = dict(zip(keys, values, strict=True)) | self._references
            scored["reference"] = torch.tensor([self._references[key] for key in keys], dtype=torch.float64)

    def _mean(self, task: NeedsUpdateMean, rounded: bool) -> Tensor:
        if rounded not in self._means:
            assert self._whole is not None
            whole = self._whole()
            self._add_references(whole, rounded)
            total = task.update_sum(whole, partial(self._log_probs, rounded))
            self._means[rounded] = torch.as_tensor(total, dtype=torch.float64) / self._task.count(whole)
        return self._means[rounded]

    def _log_probs(self, rounded: bool, batch: Batch) -> Tensor:
        values: Tensor = self._call("log_probs", batch, rounded)
        return values

    @contextmanager
    def _first_weights(self) -> Iterator[None]:
        own = [p.data for p in self._trained]
        for parameter, first in zip(self._trained, self._first, strict=True):
            parameter.data = first.to(parameter.device)
        try:
            yield
        finally:
            for parameter, values in zip(self._trained, own, strict=True):
                parameter.data = values
