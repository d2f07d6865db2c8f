"""Labels in a `torch.profiler` trace."""

import contextlib

import torch

from gacc.ops.torch_private import is_profiling


def phase(name: str) -> contextlib.AbstractContextManager[object]:
    """Names a part of the step in a trace, and costs next to nothing otherwise."""
    return torch.profiler.record_function(name) if is_profiling() else contextlib.nullcontext()
