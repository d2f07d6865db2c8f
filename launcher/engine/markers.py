"""Calls made when backward comes back to given points of a forward, whatever tensors cross those points.

On one thread, autograd always runs the newest node that is left. So a node that depends on nothing but the markers
after it runs exactly when everything made after it is done. Hooks on a block's outputs would miss a loss that the
block stores, an output that is changed in place, and one inside an object.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, call: Callable[[], object]) -> Tensor:
        ctx.call = call
        ctx.calls_no_backward = True  # For `backward.leaves`.
        ctx.set_materialize_grads(False)
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[None, None]:
        ctx.call()
        return None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Markers:
    """The markers of one forward: a chain of autograd nodes, which pass on an empty tensor."""

    def __init__(self, device: torch.device) -> None:
        self._token = torch.empty(0, device=device, requires_grad=True)

    def add(self, call: Callable[[], object]) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self._token = _Marker.apply(self._token, call)

    def join(self, output: Tensor) -> Tensor:
        """`output`, with a backward that also runs the markers. Run it under `in_order`."""
        joined: Tensor = _Join.apply(output, self._token)
        return joined


def in_order() -> AbstractContextManager[object]:
    """Keeps backward on this thread. With a thread for each device, a marker could overtake work on the CPU."""
    return torch.autograd.set_multithreading_enabled(False)
