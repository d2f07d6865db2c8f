"""Naming, once each, the dropout sites whose masks depend on the layout."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

from gacc.launcher.assembly.job import Job
from gacc.launcher.model.dropout import Sites
from gacc.launcher.task import forward_name
from gacc.launcher.training.guards import trial
from gacc.launcher.training.guards.randomness import COUPLED

log = logging.getLogger(__name__)

SHOWN = 8


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:SHOWN])
    if len(names) > SHOWN:
        return f"{shown} and {len(names) - SHOWN} more"
    return shown


class DropoutGuard:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_first = True
        self._named: set[str] = set()
        self._doubtful: set[str] = set()
        """The sites at which another dimension than the first is as long as the micro-batch too."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Encloses an attempt. After the first, all ranks name what any found. Later, each names its own."""
        sites = self._job.root.sites
        if sites is None:
            yield
        elif self._is_first:
            self._is_first = False
            with self._watching_first(sites):
                yield
        else:
            yield
            self._warn(sites.unkeyed)

    @contextlib.contextmanager
    def _watching_first(self, sites: Sites) -> Iterator[None]:
        def observe(shape: Sequence[int], samples: int) -> None:
            if samples > 1 and shape[0] == samples and samples in shape[1:]:
                self._doubtful.add(sites.name())

        with sites.observed(observe):
            yield
        world = self._job.world
        if any(world.gather(bool(self._doubtful))):
            self._try_one_sample(sites)
        self._warn(itertools.chain.from_iterable(world.gather(list(sites.unkeyed))))

    def _try_one_sample(self, sites: Sites) -> None:
        """Finds the doubtful sites whose first dimension only happened to be as long as the micro-batch."""
        job = self._job

        def observe(shape: Sequence[int], samples: int) -> None:
            if shape[0] != samples and sites.name() in self._doubtful:
                sites.unkeyed[sites.name()] = None

        method = forward_name(job.root.task) if job.root.stage is None else "loss"
        # A task that cannot collate or run a single sample may still train.
        with sites.observed(observe), trial.running(job), job.root.forgiving(), contextlib.suppress(Exception):
            job.runner.call(job.state.train.filler(), method)

    def _warn(self, names: Iterable[str]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in self._named]
        if not new:
            return
        self._named.update(new)
        log.warning(
            "The dropout in %s cannot be keyed by the sample, %s. That needs nn.Dropout, F.dropout or attention, "
            "on a tensor whose first dimension is the samples.",
            listed(new),
            COUPLED,
        )
