"""Each trainer under the fastest of its settings.

gacc keeps the pages that it frees (`gacc.launcher.cluster.allocator`), which spares it a page fault for each. Any
trainer can have that through `MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000`, so every peer is offered it too.
"""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.ours import Gacc
from benchmarks.teams import Step, Trainer, compare
from gacc.launcher.distributed.world import World

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass
class KeepingPages:
    trainer: Trainer

    def __call__(self, world: World) -> Step:
        step = self.trainer(world)
        glibc = ctypes.CDLL(None)
        glibc.malloc_trim(0)  # As gacc does, so that what building the model freed is not counted as its memory.
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        glibc.mallopt(_M_MMAP_MAX, 0)
        return step


def _faster(trainers: Mapping[str, Trainer], ranks: int, turns: int, **options: Any) -> str:
    figures = compare(trainers, ranks, turns, **options)
    print("; ".join(f"{name}: {each.timing()} ms" for name, each in figures.items()), flush=True)
    return min(figures, key=lambda name: figures[name].seconds)


def at_their_best(
    trainers: Mapping[str, Trainer], ranks: int, turns: int, search: bool = True, **options: Any
) -> dict[str, Trainer]:
    """Each trainer under its fastest settings, which its name then gives. Turns of their own decide, not the last ones.

    The allocator is settled first. With `search`, each of a trainer's `choices` follows, on top of those that have won.
    A choice names its other settings, each as new values for the trainer's fields.
    """
    best, turns = {}, -(-turns // 2)
    for name, trainer in trainers.items():
        keeps_pages = False
        if not isinstance(trainer, Gacc):
            settings = {f"{name}, default allocator": trainer, f"{name}, pages kept": KeepingPages(trainer)}
            keeps_pages = settings[name := _faster(settings, ranks, min(turns, 3), **options)] is not trainer
        for choice in getattr(trainer, "choices", ()) if search else ():
            plain = {name: trainer} | {f"{name}, {each}": replace(trainer, **fields) for each, fields in choice.items()}
            settings = {label: KeepingPages(each) if keeps_pages else each for label, each in plain.items()}
            trainer = plain[name := _faster(settings, ranks, turns, **options)]
        best[name] = KeepingPages(trainer) if keeps_pages else trainer
    return best
