"""The fields of a batch that no `collate` can know: the reference's values, the update's mean, and its figures."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.assembly.job import Job
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.mesh import TOKENS
from gacc.launcher.io.trace import phase
from gacc.launcher.task import Batch
from gacc.launcher.task.abilities import supports
from gacc.launcher.task.comparing import Figures, HasFigures, HasReference, NeedsUpdateMean
from gacc.launcher.training.reference_pass import keys_of
from gacc.ops.shard import upload


class UpdateFields:
    """Completes the micro-batches of an update, or of an evaluation's batch. Every rank makes the same calls."""

    def __init__(self, job: Job) -> None:
        task = job.root.task
        self._job = job
        self._with_reference = task if supports(task, HasReference) else None
        self._with_mean = task if supports(task, NeedsUpdateMean) else None
        self._with_figures = task if supports(task, HasFigures) else None
        self.summed_names = () if self._with_figures is None else tuple(self._with_figures.summed_names())
        self._figures: list[Figures] = []

    def add_to(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Writes into their batches."""
        present = [(each, each.batch) for each in micro_batches if each.batch is not None]
        if self._with_reference is not None:
            for micro_batch, batch in present:
                for scored in self._with_reference.scored_batches(batch):
                    scored["reference"] = self._references(scored, micro_batch.filler)
        if self._with_mean is not None:
            mean = self._mean(self._with_mean, present)
            for _, batch in present:
                batch["update_mean"] = mean
        self._figures = []
        if self.summed_names and self._job.state.mesh.index(*TOKENS) == 0:
            counted: list[Any] = [batch for micro_batch, batch in present if not micro_batch.filler]
            self._figures = [Figures() for _ in counted]
            for batch, figures in zip(counted, self._figures, strict=True):
                batch["figures"] = figures

    def _references(self, batch: Batch, is_filler: bool) -> Tensor:
        references = self._job.state.references
        if is_filler or references is None:
            return torch.zeros(len(keys_of(batch)), dtype=torch.float64)
        values = torch.from_numpy(references.of(keys_of(batch)))
        return values.pin_memory() if self._job.world.device.type == "cuda" else values

    @torch.no_grad()
    def _mean(self, task: NeedsUpdateMean, present: Sequence[tuple[MicroBatch, Batch]]) -> Tensor:
        """Ranks that have the same samples add the same to both sums, which leaves their ratio as it is."""
        mesh = self._job.state.mesh
        terms = 0
        on_host = 0.0
        on_device = []
        with phase("update_mean"):
            for micro_batch, batch in present:
                part = task.update_sum(batch, partial(self._log_probs, micro_batch))
                if part is None or micro_batch.filler:
                    continue
                terms += micro_batch.terms
                if isinstance(part, Tensor):
                    on_device.append(part)
                else:
                    on_host += part
            sums = upload([on_host, terms], torch.float64, mesh.world.device)
            for part in on_device:
                sums[0] += part
            mesh.group(*mesh.axes).all_reduce(sums).wait()
        # With no terms the update is skipped, but its fillers still divide by the mean.
        return torch.where(sums[1] > 0, sums[0] / sums[1], 1.0)

    def _log_probs(self, micro_batch: MicroBatch, batch: Batch) -> Tensor | None:
        values: Tensor | None = self._job.runner.call(micro_batch._replace(batch=batch), "log_probs")
        return values

    def sums(self) -> Tensor | None:
        """This rank's part of each of `summed_names`, once the losses have run."""
        if not self.summed_names:
            return None
        total = torch.zeros(len(self.summed_names), dtype=torch.float64, device=self._job.world.device)
        for figures in self._figures:
            if figures.sums:
                total += torch.stack([figures.sums[name] for name in self.summed_names])
        return total

    def figures(self, sums: Sequence[float], terms: float) -> Mapping[str, float]:
        """A row's fields, from all the ranks' sums."""
        if self._with_figures is None or not terms:
            return {}
        return self._with_figures.figures({name: x / terms for name, x in zip(self.summed_names, sums, strict=True)})
