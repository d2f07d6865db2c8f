"""Keeping the state of a `torch.optim` class in host memory between its steps, which run on the device."""

from typing import Any

import torch
from torch import Tensor

from gacc.ops.link import HostLink
from gacc.ops.torch_private import tree_map_with_path


class ParkedState:
    """The homes of one instance's tensors. A class may replace a tensor in any step, so each is known by its path."""

    def __init__(self, instance: torch.optim.Optimizer, link: HostLink) -> None:
        self._instance = instance
        self._link = link
        self._homes: dict[str, Tensor] = {}

    def fetch(self) -> None:
        """Brings the state to the device."""
        values = dict(zip(self._homes, self._link.fetch(list(self._homes.values())), strict=True))
        self._replace_leaves(values.get)

    def park(self, weight: Tensor) -> None:
        """Sends the tensors that are of the `weight`'s class and device to the host. Counters stay where they are."""
        earlier = self._homes
        homes: dict[str, Tensor] = {}
        values = []

        def move(path: str, leaf: Any) -> Any:
            if type(leaf) is not type(weight) or leaf.device != weight.device or not leaf.dim():
                return leaf
            home = earlier.get(path)
            if home is None or (home.shape, home.dtype) != (leaf.shape, leaf.dtype):
                home = self._link.zeros(leaf.numel(), leaf.dtype).view(leaf.shape)
            homes[path] = home
            values.append(leaf.detach())
            return home

        self._replace_leaves(move)
        self._link.store(list(homes.values()), values)
        if any(homes.get(path) is not home for path, home in earlier.items()):
            self._link.wait()  # A home that is to be freed may still be read by its fetch.
        self._homes = homes

    def _replace_leaves(self, function: Any) -> None:
        (parameter,) = self._instance.param_groups[0]["params"]
        if parameter in self._instance.state:
            self._instance.state[parameter] = tree_map_with_path(function, self._instance.state[parameter])
