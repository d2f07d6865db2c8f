"""Where a rank's masters and optimizer state live, and how code on the device reaches them there.

A tensor's *home* is its permanent memory. Without `offload.optimizer` that is on the device, and nothing travels.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gacc.ops import pinned
from gacc.ops.layout import round_up
from gacc.ops.torch_private import foreach_copy_

_STORES_IN_FLIGHT = 2


class Link:
    """The state lives on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def zeros(self, numel: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A new home."""
        return torch.zeros(numel, dtype=dtype, device=self.device)

    def vectors(self, lengths: Sequence[int], dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """New homes of these lengths, aligned in one buffer."""
        if not lengths:
            return []
        sizes = [round_up(length) for length in lengths]
        parts = self.zeros(sum(sizes), dtype).split(sizes)
        return [part[:length] for part, length in zip(parts, lengths, strict=True)]

    def fetch(self, homes: Sequence[Tensor]) -> list[Tensor]:
        """The values of `homes` on the device, to be read."""
        return list(homes)

    def store(self, homes: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """Copies values from the device to `homes`. They must not change until the update ends."""
        foreach_copy_(list(homes), list(values))

    @contextlib.contextmanager
    def lending(self, homes: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The values of `homes` on the device, to be changed in place."""
        yield list(homes)

    def wait(self) -> None:
        """Returns when the host may use the homes. Here the stream's own order is enough."""


class Arrival(Protocol):
    def synchronize(self) -> None:
        """Makes the host wait until the copies are complete."""

    def wait(self) -> None:
        """Makes the current stream wait until then."""


class Lane:
    """A side stream for copies in one direction. On a CPU torch's streams do nothing, and a copy is made at once."""

    def __init__(self, device: torch.device) -> None:
        self._streams: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self._stream = self._streams.Stream()

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Arrival:
        """Starts to copy each pair's second tensor to its first, after the work that the current stream has so far.

        The caller keeps both alive and unchanged until they arrive.
        """
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
        arrival = self._streams.Event()
        arrival.record(self._stream)
        return arrival  # type: ignore[no-any-return]


class HostLink(Link):
    """The state lives in pinned host memory. The host may read or change it only after `wait`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.down = Lane(device)
        """From the device to the host."""
        self.up = Lane(device)
        self._stores: deque[tuple[Arrival, Sequence[Tensor]]] = deque()
        """The stores under way. Their values are held, since the allocator knows nothing of a side stream's reads."""

    def zeros(self, numel: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return pinned.zeros(numel, dtype, self.device)

    def fetch(self, homes: Sequence[Tensor]) -> list[Tensor]:
        # On the current stream, whose allocator has the memory that the activations gave up.
        return [home.to(self.device, non_blocking=True, copy=True) for home in homes]

    def store(self, homes: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        self._stores.append((self.down.copy(zip(homes, values, strict=True)), values))
        self.wait(leaving=_STORES_IN_FLIGHT)  # Or the host would run ahead, and fetch the whole state at once.

    @contextlib.contextmanager
    def lending(self, homes: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        values = self.fetch(homes)
        yield values
        self.store(homes, values)

    def wait(self, leaving: int = 0) -> None:
        """Waits for all but the last `leaving` stores, and so for the fetches that came before those."""
        while len(self._stores) > leaving:
            arrival, _ = self._stores.popleft()
            arrival.synchronize()
