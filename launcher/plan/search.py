"""The search of `gacc plan --fit`: every layout that the speed settings reach, the fastest first, until one fits.

Most layouts are ruled out with no trace of their own, by the state that stays in memory, or by a smaller micro-batch
that is too large already. The one that is chosen has been planned in full.
"""

import itertools
import math
from collections.abc import Iterable, Set

from gacc.launcher.config import savings
from gacc.launcher.config.savings import Circumstances, Setting
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.planner import Planner

_NO_GAIN = 0.005
"""A micro-batch is not doubled for less than this share of the time."""


def by_time(config: Config, job: Circumstances) -> list[Setting]:
    """The config itself, and then all that steps lead to from it, the fastest first."""
    found: dict[frozenset[object], Setting] = {}
    waiting: list[Setting] = [{}]
    while waiting:
        setting = waiting.pop()
        for step in savings.steps(config.override(setting), job):
            following = setting | step
            if frozenset(following.items()) not in found:
                found[frozenset(following.items())] = following
                waiting.append(following)

    def time(setting: Setting) -> float:
        return savings.slowdown(config.override(setting), job)

    def is_needlessly_large(setting: Setting) -> bool:
        smaller = savings.step(savings.SAVINGS["micro-batch"], config.override(setting), job)
        return smaller is not None and time(setting | smaller) < (1 + _NO_GAIN) * time(setting)

    worthwhile = itertools.filterfalse(is_needlessly_large, found.values())
    return [{}, *sorted(worthwhile, key=lambda setting: (time(setting), len(setting)))]


class Search:
    """Judges the layouts of one config on some hardware. `pinned` holds the keys that must stay."""

    def __init__(self, planner: Planner, config: Config, hardware: Hardware, pinned: Set[str]) -> None:
        assert hardware.limit is not None
        self._planner = planner
        self._config = config
        self._hardware = hardware
        self._pinned = pinned
        self._limit = hardware.limit

    def job(self) -> Circumstances:
        return self._planner.circumstances(self._config, self._hardware, self._pinned)

    def fastest(self) -> Setting | None:
        job = self.job()
        found = self.first_that_fits(by_time(self._config, job), job)
        if self.job() != job:  # A trace has shown that the micro-batch must stay.
            return self.fastest()
        return found

    def first_that_fits(self, settings: Iterable[Setting], job: Circumstances) -> Setting | None:
        for setting in settings:
            try:
                if self._fits(self._config.override(setting), job):
                    return setting
            except InputError:  # The model may refuse a setting, as one that changes its input does recomputing.
                if not setting:
                    raise
        return None

    def _fits(self, config: Config, job: Circumstances) -> bool:
        planner = self._planner
        if config.parallel != self._config.parallel and self._least_resident(config) > self._limit:
            return False  # This spares building the model again.
        room = self._limit - planner.resident_bytes(config, self._hardware)
        if room < 0 or not self._may_have_room(config, job, room):
            return False
        if not self._is_traced(config) and self._is_traced(self._config):
            return False  # It only seems to fit, since its activations are not counted.
        needed = planner.host(config, self._hardware).needed
        return self._hardware.holds(planner.stage(config, self._hardware).memory.total, needed)

    def _least_resident(self, config: Config) -> int:
        """The state of a rank at stage 3 over all the ranks. No `parallel` key leaves less."""
        sharded = {"sharding.stage": 3, "sharding.group_size": "auto", "groups.hierarchical": False}
        offload = {"offload.optimizer": config.offload.optimizer}
        return self._planner.resident_bytes(self._config.override(sharded | offload), self._hardware)

    def _is_traced(self, config: Config) -> bool:
        return not isinstance(self._planner.traces(config, self._hardware), str)

    def _may_have_room(self, config: Config, job: Circumstances, room: float) -> bool:
        """Whether the activations alone take no more than `room`.

        It works up from the smallest micro-batch, whose trace is the quickest and serves every larger one too.
        """
        smaller = savings.climb(savings.SAVINGS["micro-batch"], config, job)
        sizes = [*reversed(list(smaller)), {}]
        index = 0
        while True:
            activations = self._activations(config.override(sizes[index]))
            if activations > room or index == len(sizes) - 1:
                return activations <= room
            doublings = int(math.log2(max(room, 1) / max(activations, 1)))
            index = min(index + max(doublings, 1), len(sizes) - 1)

    def _activations(self, config: Config) -> int:
        """One micro-batch's most, in the pipeline stage where that is least."""
        traces = self._planner.traces(config, self._hardware)
        if isinstance(traces, str):
            return 0
        return min(max(event.peak for event in trace.events) for trace in traces)
