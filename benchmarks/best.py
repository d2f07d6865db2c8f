"""Each trainer under the fastest of its settings.

gacc keeps the pages that it frees (`gacc.launcher.cluster.allocator`), which spares it a page fault for each. Any
trainer can have that through `MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000`, so every peer is offered it too.
"""

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from benchmarks.ours import Gacc
from benchmarks.teams import Step, Trainer, compare
from gacc.launcher.distributed.world import World

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@runtime_checkable
class HasChoices(Protocol):
    """A dataclass trainer with settings to search. Each choice maps its alternatives' names to new field values."""

    choices: tuple[dict[str, dict[str, Any]], ...]


@dataclass
class KeepingPages:
    """A trainer under gacc's allocator settings."""

    trainer: Trainer

    def __call__(self, world: World) -> Step:
        step = self.trainer(world)
        glibc = ctypes.CDLL(None)
        glibc.malloc_trim(0)  # As gacc does, so that what building the model freed is not counted as its memory.
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        glibc.mallopt(_M_MMAP_MAX, 0)
        return step


def _fastest(trainers: Mapping[str, Trainer], ranks: int, turns: int, **options: Any) -> str:
    figures = compare(trainers, ranks, turns, **options)
    print("; ".join(f"{name}: {each.timing()} ms" for name, each in figures.items()), flush=True)
    return min(figures, key=lambda name: figures[name].seconds)


def _at_its_best(
    name: str, trainer: Trainer, ranks: int, turns: int, search: bool, **options: Any
) -> tuple[str, Trainer]:
    keeps_pages = False
    if not isinstance(trainer, Gacc):
        allocators = {f"{name}, default allocator": trainer, f"{name}, pages kept": KeepingPages(trainer)}
        name = _fastest(allocators, ranks, min(turns, 3), **options)
        keeps_pages = allocators[name] is not trainer

    def with_allocator(candidate: Trainer) -> Trainer:
        return KeepingPages(candidate) if keeps_pages else candidate

    if search and isinstance(trainer, HasChoices):
        for choice in trainer.choices:
            candidates = {name: trainer}
            for alternative, fields in choice.items():
                candidates[f"{name}, {alternative}"] = replace(trainer, **fields)
            timed = {label: with_allocator(candidate) for label, candidate in candidates.items()}
            name = _fastest(timed, ranks, turns, **options)
            trainer = candidates[name]
    return name, with_allocator(trainer)


def at_their_best(
    trainers: Mapping[str, Trainer], ranks: int, turns: int, search: bool = True, **options: Any
) -> dict[str, Trainer]:
    """Each trainer under its fastest settings, which are added to its name.

    The allocator is settled first. With `search`, each of the trainer's choices follows, on top of the earlier winners.
    The search has turns of its own, so that a lucky turn that picked a setting is not also reported.
    """
    search_turns = math.ceil(turns / 2)
    return dict(_at_its_best(name, each, ranks, search_turns, search, **options) for name, each in trainers.items())
