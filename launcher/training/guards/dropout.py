"""Naming, once each, the dropout sites whose masks depend on the layout."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import torch

from gacc.launcher.assembly.job import Job
from gacc.launcher.model import blocks
from gacc.launcher.model.dropout import Sites
from gacc.launcher.model.modes import evaluating
from gacc.launcher.model.patching import patched
from gacc.launcher.task import forward_name
from gacc.launcher.training.guards.randomness import COUPLED

log = logging.getLogger(__name__)

SHOWN = 8


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")


class DropoutGuard:
    def __init__(self, job: Job) -> None:
        self._job, self._is_first = job, True
        self._named: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Encloses an attempt. After the first, all ranks name what any found. Later, each names its own."""
        if (sites := self._job.root.sites) is None:
            yield
            return
        if not self._is_first:
            yield
            self._name(sites.unkeyed)
            return
        self._is_first, doubtful = False, set()

        def observe(shape: Sequence[int], samples: int) -> None:
            if 1 < shape[0] == samples and samples in shape[1:]:
                doubtful.add(sites.name())

        with patched(sites, "observe", observe):
            yield
        gather = self._job.world.gather
        if any(gather(bool(doubtful))):
            self._try_one_sample(sites, doubtful)
        self._name(name for own in gather(list(sites.unkeyed)) for name in own)

    def _try_one_sample(self, sites: Sites, doubtful: set[str]) -> None:
        """Finds the sites whose first dimension only happened to be as long as the micro-batch."""
        job = self._job

        def observe(shape: Sequence[int], samples: int) -> None:
            if shape[0] != samples and (name := sites.name()) in doubtful:
                sites.unkeyed[name] = None

        method = forward_name(job.root.task) if job.root.stage is None else "loss"
        # A task that cannot bear the trial may still train. Other pipeline stages would wait for one that gave up.
        bearing = contextlib.suppress(*([Exception] if job.root.stage is None else []))
        eager = torch.compiler.set_stance("force_eager") if job.config.compile else contextlib.nullcontext()
        own = getattr(job.root.task, "__dict__", {})
        before = dict(own)
        undisturbed = blocks.undisturbed(job.root.model)
        with patched(sites, "observe", observe), bearing, torch.no_grad(), evaluating(job.root), eager, undisturbed:
            job.runner.call(job.state.train.filler(), method)
        own.update(before)  # A count of its calls, as for a warm-up, is not to include this one.

    def _name(self, names: Iterable[str]) -> None:
        if new := [name for name in dict.fromkeys(names) if name not in self._named]:
            self._named.update(new)
            log.warning(
                "The dropout in %s cannot be keyed by the sample, %s. That needs nn.Dropout, F.dropout or attention, "
                "on a tensor whose first dimension is the samples.",
                listed(new),
                COUPLED,
            )
