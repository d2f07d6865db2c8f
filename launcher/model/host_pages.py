"""Host memory for parked activations, in pages that are pinned once and then reused.

Pinning is slow, and lengths vary from one micro-batch to the next. Pages fit a tensor of any size, so the pool grows
only when more is parked at once than ever before. Their sizes are powers of two, to which torch rounds pinned memory.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from gacc.ops.pinned import host_bytes

LARGE = 32 << 20
"""The bytes of a page for the bulk of a tensor, so that it takes few copies."""
SMALL = 1 << 20
"""The bytes of a page for the rest."""


def page_sizes(size: int) -> list[int]:
    """The pages that hold `size` bytes."""
    large, rest = divmod(size, LARGE)
    return [LARGE] * large + [SMALL] * -(-rest // SMALL)


class Pages(Protocol):
    def take(self, size: int) -> Sequence[Tensor]:
        """Tensors of bytes that together hold `size`."""

    def give_back(self, pages: Sequence[Tensor]) -> None: ...


class Pool:
    def __init__(self, pinned: bool, require_room: Callable[[int], None]) -> None:
        """`require_room(size)` raises if the host cannot spare that many bytes more."""
        self._pinned = pinned
        self._require_room = require_room
        self._free: dict[int, list[Tensor]] = {LARGE: [], SMALL: []}

    def take(self, size: int) -> list[Tensor]:
        sizes = page_sizes(size)
        missing = [page for page, free in self._free.items() for _ in range(sizes.count(page) - len(free))]
        if missing:
            self._require_room(sum(missing))
        for page in missing:
            self._free[page].append(host_bytes(page, self._pinned))
        return [self._free[page].pop() for page in sizes]

    def give_back(self, pages: Sequence[Tensor]) -> None:
        for page in pages:
            self._free[len(page)].append(page)


class Counter:
    """Counts the bytes that a `Pool` would hand out, and hands out none. It is for a forward on fake tensors."""

    def __init__(self) -> None:
        self.taken = 0

    def take(self, size: int) -> list[Tensor]:
        self.taken += sum(page_sizes(size))
        return []

    def give_back(self, pages: Sequence[Tensor]) -> None:
        """There are none."""
