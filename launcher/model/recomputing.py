"""Finding the activation checkpoints that a model's own code has opened, which torch offers no hook for."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def _open() -> Iterator[tuple[Any, str]]:
    """For each `torch.utils.checkpoint` that is in its first run, the object and attribute that hold its second."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(torch.utils.checkpoint):
            if frame.f_code is torch.utils.checkpoint.CheckpointFunction.forward.__code__:
                yield frame.f_locals["ctx"], "run_function"
            elif "gen" in frame.f_code.co_varnames and (generator := frame.f_locals.get("gen")):
                yield generator.gi_frame.f_locals["new_frame"], "recompute_fn"


def follow(wrap: Wrap) -> bool:
    """Wraps the second run of each open checkpoint, once. Returns False inside one that cannot be followed.

    That is any other `autograd.Function`: it may call the same code again in its backward.
    """
    in_function = not torch._C._is_fwd_grad_enabled()
    if not in_function and torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return True
    for owner, name in _open():
        in_function &= name != "run_function"
        if not hasattr(owner, "is_followed"):
            owner.is_followed = True
            setattr(owner, name, wrap(getattr(owner, name)))
    return not in_function
