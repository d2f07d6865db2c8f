"""`offload.activations`: the inputs of recomputed blocks wait for backward in host memory.

| when | the side stream | the compute stream |
|---|---|---|
| a block's forward | copies its input to the host | runs the block, and then waits for that copy |
| a block's second run | fetches the input of the block before it | waits for its own input, and runs the block |

Every device tensor is allocated on the compute stream, and that stream waits for a copy before the tensor can be freed.
So the allocator needs no `record_stream`, and the memory in use does not depend on timing. A host page is only ever
touched by the side stream, which runs in order. So a page can be reused at once, and the host never waits.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.model.host_pages import Pages
from gacc.ops.direct import is_dense
from gacc.ops.link import Arrival, Lane
from gacc.ops.torch_private import FakeTensor, tree_leaves, tree_map, tree_map_only, version, view_base


class _Parked:
    """One tensor's values on the host."""

    def __init__(self, tensor: Tensor, pages: Pages, lane: Lane) -> None:
        self._lane = lane
        self._device = tensor.device
        self._original = weakref.ref(tensor)
        self._version = version(tensor)
        self._shape = tensor.shape
        self._strides = tensor.stride()  # The second run needs these too, or it might save other tensors.
        self._dtype = tensor.dtype
        self._requires_grad = tensor.requires_grad
        self._span = 1 + sum((size - 1) * stride for size, stride in zip(self._shape, self._strides, strict=True))
        self._arriving: tuple[Tensor, Arrival | None] | None = None
        """The copy that is on its way to the device."""
        self._fetched: weakref.ref[Tensor] | None = None

        memory = tensor.detach().as_strided([self._span], [1])
        self._pages = pages.take(memory.nbytes)
        weakref.finalize(self, pages.give_back, self._pages)
        self.departure = lane.copy(self._pairs(memory))

    def _pairs(self, memory: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The used part of each page, and the part of the device's memory that goes with it."""
        rest = memory.view(torch.uint8)
        for page in self._pages:
            yield page[: len(rest)], rest[: len(page)]
            rest = rest[len(page) :]

    def holds(self, tensor: Tensor) -> bool:
        return self._original() is tensor and self._version == version(tensor)

    def prefetch(self) -> None:
        if self._arriving is not None:
            return
        in_use = None if self._fetched is None else self._fetched()
        if in_use is not None:  # A later block has the same input.
            self._arriving = in_use, None
            return
        memory = torch.empty(self._span, dtype=self._dtype, device=self._device)
        arrival = self._lane.copy((on_device, on_host) for on_host, on_device in self._pairs(memory))
        tensor = memory.as_strided(self._shape, self._strides).detach().requires_grad_(self._requires_grad)
        self._arriving = tensor, arrival

    def take(self) -> Tensor:
        """The tensor on the device, which is freed as soon as the caller is done with it."""
        self.prefetch()
        assert self._arriving is not None
        tensor, arrival = self._arriving
        self._arriving = None
        if arrival is not None:
            arrival.wait()
        self._fetched = weakref.ref(tensor)
        return tensor

    def __del__(self) -> None:
        if self._arriving is not None:  # Backward never came for it, and the copy must end before its memory is reused.
            self.take()


class Inputs:
    """The arguments of one call of a block, with a `_Parked` in the place of each tensor that is on the host."""

    def __init__(self, arguments: Any, parked: Sequence[_Parked], before: "weakref.ref[Inputs] | None") -> None:
        self.arguments = arguments
        self._parked = parked
        self._before = before

    def fetch(self) -> Any:
        """The arguments as the block got them. It also starts to fetch those of the call before."""
        tensors = {each: each.take() for each in self._parked}
        before = None if self._before is None else self._before()
        if before is not None:
            for each in before._parked:
                each.prefetch()
        return tree_map_only(_Parked, tensors.__getitem__, self.arguments)


class Parking:
    """Parks the inputs of all the blocks of one rank."""

    def __init__(self, device: torch.device, pages: Pages) -> None:
        self._device = device
        self._pages = pages
        self._by_id: weakref.WeakValueDictionary[int, _Parked] = weakref.WeakValueDictionary()
        """By the `id` of the original, so that an input which several blocks share is parked once."""
        self._latest: weakref.ref[Inputs] | None = None

    @functools.cached_property
    def _lane(self) -> Lane:
        """One for both directions, which keeps the uses of a page in order."""
        return Lane(self._device)

    @contextlib.contextmanager
    def parking(self, arguments: Any) -> Iterator[Inputs]:
        """Encloses a block's forward, during which its inputs travel. `arguments` is any nest of containers."""
        parked = {id(tensor): self._park(tensor) for tensor in self._hidden_states(arguments)}
        inputs = Inputs(tree_map(lambda leaf: parked.get(id(leaf), leaf), arguments), [*parked.values()], self._latest)
        self._latest = weakref.ref(inputs)
        try:
            yield inputs
        finally:
            for each in parked.values():
                each.departure.wait()

    def _hidden_states(self, arguments: Any) -> list[Tensor]:
        """The inputs that need a gradient. After frozen layers there may be none, and then it is the first of floats.

        That leaves masks and rotary tables where they are. All blocks share those, so parking them would free nothing.
        """
        floats = [leaf for leaf in tree_leaves(arguments) if self._is_activation(leaf)]
        trained = [tensor for tensor in floats if tensor.requires_grad]
        return trained if trained else floats[:1]

    def _is_activation(self, value: Any) -> bool:
        if type(value) not in (Tensor, FakeTensor) or not is_dense(value):
            return False
        if isinstance(value, nn.Parameter) or isinstance(view_base(value), nn.Parameter) or value.is_inference():
            return False
        return bool(value.is_floating_point() and value.device == self._device)

    def _park(self, tensor: Tensor) -> _Parked:
        parked = self._by_id.get(id(tensor))
        if parked is None or not parked.holds(tensor):
            parked = _Parked(tensor, self._pages, self._lane)
            self._by_id[id(tensor)] = parked
        return parked
