"""What differs between the supported torch versions."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

# torch 2.14 renames these two and deprecates the old names.
reduce_scatter: Callable[..., Any] = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
