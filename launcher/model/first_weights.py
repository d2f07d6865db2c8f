"""The first values of a model on the meta device, as its task's `initialise` describes them."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from gacc.launcher.errors import InputError

BLOCK = 1 << 20
"""Elements drawn from one seed. A rank draws only the blocks that its slices touch."""


@runtime_checkable
class WeightSource(Protocol):
    def fill(self, name: str, offset: int, out: Tensor) -> None:
        """Copies a slice of the flattened tensor `name`, from `offset` on, into `out`, if this source has it."""


Start = Distribution | float | Tensor | WeightSource
"""A tensor's first values: the distribution of each element, a constant, the values, or where to read them."""
Initialise = Callable[[str, tuple[int, ...]], Start]
T = TypeVar("T")

_made: ContextVar[dict[Hashable, Any] | None] = ContextVar("made", default=None)


@contextlib.contextmanager
def in_chunks() -> Iterator[None]:
    """Encloses the reading of one tensor, chunk by chunk. A source that has to make it whole then does so once."""
    token = _made.set({})
    try:
        yield
    finally:
        _made.reset(token)


def made_once(key: Hashable, make: Callable[[], T]) -> T:
    """What `make` returns. Within `in_chunks`, it is kept under `key`."""
    made = _made.get()
    if made is None:
        return make()
    if key not in made:
        made[key] = make()
    found: T = made[key]
    return found


class FirstWeights:
    """A `WeightSource` in which a random element depends only on the seed, its tensor's name and its index."""

    def __init__(self, initialise: Initialise, model: nn.Module, seed: int) -> None:
        self._initialise = initialise
        self._seed = seed
        self.shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if p.is_meta}
        self._dtypes = {name: p.dtype for name, p in model.named_parameters()}

    def start(self, name: str) -> Start:
        """What `initialise` returns for a parameter. Raises if that does not describe its values."""
        shape = self.shapes[name]
        with seeded(self._seed, name):  # It may draw a whole tensor itself.
            start = self._initialise(name, shape)
        if isinstance(start, Distribution):
            fits = not start.batch_shape and not start.event_shape
            found = "a distribution of several numbers"
        elif isinstance(start, Tensor):
            fits = start.shape == shape and not start.is_meta
            found = f"a {start.device.type} tensor of shape {tuple(start.shape)}"
        else:
            fits = isinstance(start, int | float | WeightSource)
            found = type(start).__name__
        if not fits:
            raise InputError(
                f"The task's initialise returned {found} for {name}. Return the distribution of one element, such as "
                f"torch.distributions.Normal(0.0, 0.02), a number, or a tensor of shape {shape}."
            )
        return start

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        if name not in self.shapes:
            return
        start = made_once((self, name), lambda: self._flat_start(name))
        if isinstance(start, Distribution):
            self._draw(start, name, offset, out)
        elif isinstance(start, Tensor):
            out.copy_(start[offset : offset + len(out)])
        elif isinstance(start, WeightSource):
            start.fill(name, offset, out)
        else:
            out.fill_(start)
        if self._dtypes[name].itemsize < out.itemsize:  # A master starts where the model's 16-bit parameter would.
            out.copy_(out.to(self._dtypes[name]))

    def _flat_start(self, name: str) -> Start:
        start = self.start(name)
        return start.detach().reshape(-1) if isinstance(start, Tensor) else start

    def _draw(self, distribution: Distribution, name: str, offset: int, out: Tensor) -> None:
        """Draws on the CPU, so that the run's device does not change the numbers."""
        size = math.prod(self.shapes[name])
        end = offset + len(out)
        for first in range(offset // BLOCK * BLOCK, end, BLOCK):
            with seeded(self._seed, name, first):
                block = distribution.sample((min(BLOCK, size - first),))
            low = max(first, offset)
            high = min(first + BLOCK, end)
            out[low - offset : high - offset].copy_(block[low - first : high - first])


@contextlib.contextmanager
def seeded(*keys: object) -> Iterator[None]:
    """Seeds torch's CPU generator by `keys` for a while."""
    with torch.random.fork_rng(devices=[]):
        digest = hashlib.sha256(" ".join(map(str, keys)).encode()).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest[:8]))
        yield
