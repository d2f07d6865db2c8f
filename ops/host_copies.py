"""Reading a batch's integer tensors on the host after they have been sent to a device, which takes no host sync."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gacc.ops.torch_private import version, view_base

_copies: Any = WeakTensorKeyDictionary()
"""For each tensor that `send` made: the host's tensor, and the version at which the two were equal."""


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. The host's values stay known for as long as the result is not changed."""
    sent = tensor.to(device, non_blocking=True)
    remember(sent, tensor)
    return sent


def remember(on_device: Tensor, host: Tensor) -> None:
    """Notes that a tensor which is no view has the values of `host`."""
    if not _is_on_host(on_device) and _is_on_host(host) and host.dtype == torch.int64 and not on_device.is_inference():
        _copies[on_device] = host, version(on_device)


def on_host(tensor: Tensor) -> Tensor | None:
    """The values of a tensor on the CPU, of one that `send` made, or of a view of that. None for any other."""
    if _is_on_host(tensor):
        return tensor
    base = view_base(tensor)
    sent = tensor if base is None else base
    host, version_when_sent = _copies.get(sent, (None, None))
    if host is None or version(sent) != version_when_sent:
        return None
    # A copy to a device closes the gaps of a slice, and `clone` closes them in the same way.
    dense: Tensor = host.clone()
    return dense.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_on_host(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
