"""Opening activation checkpoints, and finding those that a model's own code has opened.

A checkpoint runs its function again in backward. Torch rewinds its generators for that, and gacc must rewind its
dropout sites too, or the second run would draw other masks than the first and give wrong gradients. Torch has no hook
for this, so the code here rests on how `torch.utils.checkpoint` is written. A checkpoint that is not as expected stops
the run.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from gacc.launcher.errors import InputError
from gacc.ops.torch_private import is_forward_ad_enabled, open_unpack_hooks

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

_REENTRANT_FORWARD = torch.utils.checkpoint.CheckpointFunction.forward.__code__


def checkpointed(function: Function, *args: Any) -> Any:
    """Calls a function, keeps none of the tensors that it saves, and calls it again when backward needs them."""
    # `checkpoint` rewinds a GPU's generator only if a positional argument is on that GPU, and there may be none.
    on_device = torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu")
    return torch.utils.checkpoint.checkpoint(lambda _, *args: function(*args), on_device, *args, use_reentrant=False)


def follow(wrap: Wrap) -> bool:
    """Wraps the second run of each open checkpoint, once. Returns False inside one that cannot be followed.

    That is any other `autograd.Function`: it may call the same code again in its backward.
    """
    for state in _non_reentrant():
        _wrap_once(state, "recompute_fn", wrap)
    if is_forward_ad_enabled():  # It is off in the forward of every `autograd.Function`.
        return True
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    reentrant = [frame for frame in frames if frame.f_code is _REENTRANT_FORWARD]
    for frame in reentrant:
        first_argument = frame.f_code.co_varnames[0]
        context = frame.f_locals[first_argument]
        _wrap_once(context, "run_function", wrap)
    if not reentrant:
        return False
    others = set(_forwards(torch.autograd.Function)) - {_REENTRANT_FORWARD}
    return not any(frame.f_code in others for frame in frames)


def require_no_foreign_function() -> None:
    """Refuses compiled dropout inside an `autograd.Function` that is not torch's. It cannot be left to torch there."""
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        may_be_one = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
        is_foreign = may_be_one and not frame.f_globals["__name__"].startswith("torch.")
        if is_foreign and code in _forwards(torch.autograd.Function):
            raise InputError(
                f"Compiled code with dropout runs inside {code.co_qualname}, whose backward may run it again "
                "with other masks. Use torch.utils.checkpoint, or give the task the attribute `keyed_dropout = False`."
            )


def _forwards(base: type[torch.autograd.Function]) -> Iterator[object]:
    """The code of the `forward` of every class beneath `base`."""
    for kind in base.__subclasses__():
        yield getattr(inspect.unwrap(kind.forward), "__code__", None)
        yield from _forwards(kind)


def _non_reentrant() -> Iterator[object]:
    """The state of each checkpoint with `use_reentrant=False` that is in its first run, which its unpack hook holds."""
    for unpack in open_unpack_hooks():
        if getattr(unpack, "__module__", None) != torch.utils.checkpoint.__name__:
            continue
        if not inspect.isfunction(unpack):
            raise _unknown_checkpoint()
        if not unpack.__closure__:  # The hook of a second run holds nothing.
            continue
        held = [cell.cell_contents for cell in unpack.__closure__]
        states = [each for each in held if hasattr(each, "recompute_fn")]
        if not states:
            raise _unknown_checkpoint()
        yield from states


def _wrap_once(owner: Any, name: str, wrap: Wrap) -> None:
    if not hasattr(owner, name):
        raise _unknown_checkpoint()
    if not hasattr(owner, "is_followed"):
        owner.is_followed = True
        setattr(owner, name, wrap(getattr(owner, name)))


def _unknown_checkpoint() -> InputError:
    return InputError(
        f"gacc cannot repeat its dropout masks in the activation checkpoints of torch {torch.__version__}. Install a "
        "version of torch that gacc declares, or give the task the attribute `keyed_dropout = False`."
    )
