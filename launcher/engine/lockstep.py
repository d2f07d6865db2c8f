"""Stopping ranks that are about to gather different blocks at stage 3, before the back end aborts or hangs."""

import pickle
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.errors import GaccError
from gacc.launcher.model.root import Root

DIFFERENT_BLOCKS = (
    "The ranks ran different blocks, and at stage 3 every rank must use the same sharded weights in the same order. "
    "Turn off layerdrop and the like, name what depends on the data in sharding.keep_whole, or use sharding.stage=2."
)


def _host_generators() -> int:
    return hash((random.getstate(), torch.get_rng_state().numpy().tobytes(), pickle.dumps(np.random.get_state())))


class BlockOrder:
    """Has the ranks compare each bucket before they gather it.

    That makes the host wait, so it ends after the first update, unless the model has run only some of a list's blocks
    or drawn a random number between two, as layerdrop does.
    """

    def __init__(self, group: Group, root: Root, blocks: Sequence[nn.Module]) -> None:
        self._group, self._device, self._blocks = group, root.device, set(blocks)
        lists = (self._blocks.intersection(module.children()) for module in root.model.modules())
        self._lists = [siblings for siblings in lists if siblings]
        self._called: set[nn.Module] = set()
        self._generators: int | None = None
        self._compares, self._unsteady, self._needed = True, False, False

    def begin(self) -> None:
        self._called, self._generators = set(), None

    def enter(self, bucket: int, module: nn.Module | None) -> None:
        if self._compares and module in self._blocks:
            self._called.add(module)
            self._unsteady |= self._generators not in (None, _host_generators())
        self._compare(bucket)

    def leave(self, module: nn.Module) -> None:
        if self._compares and module in self._blocks:
            self._generators = _host_generators()

    def end(self) -> None:
        self._unsteady |= any(0 < len(siblings & self._called) < len(siblings) for siblings in self._lists)
        self._compare(-1)

    def end_update(self) -> None:
        self._compares = self._needed

    def _compare(self, bucket: int) -> None:
        if self._compares:
            rows = torch.tensor([bucket, self._unsteady] * self._group.size, device=self._device)
            self._group.all_gather(rows).wait()
            buckets, unsteady = rows.view(-1, 2).t().tolist()
            if len(set(buckets)) > 1:
                raise GaccError(DIFFERENT_BLOCKS)
            self._needed |= any(unsteady)
