"""Putting a model in training mode, except for the parts that its task means to keep in eval mode."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import nn

from gacc.launcher.model.patching import patched

log = logging.getLogger(__name__)

T = TypeVar("T")


def _noting_eval(chosen: list[nn.Module], loaded: list[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Notes each module that `eval()` is called on. Its mode alone cannot tell the task's call from a loader's."""
    original = nn.Module.train

    def train(module: nn.Module, mode: bool = True) -> nn.Module:
        callers = [frame.f_code for frame, _ in traceback.walk_stack(None)]
        if train.__code__ not in callers:  # Not a parent's call on its children.
            inside = set(module.modules())
            chosen[:] = [each for each in chosen if not mode or each not in inside]
            if not mode:
                (loaded if any(code.co_name == "from_pretrained" for code in callers) else chosen).append(module)
        return original(module, mode)

    return patched(nn.Module, "train", train)


def for_training(build: Callable[[], T]) -> T:
    """Builds a model, and undoes the eval mode that `from_pretrained` leaves, in which dropout is off.

    A part stays in eval mode if the task called `eval()` on it, or if it was loaded and is frozen, like a teacher.
    """
    chosen: list[nn.Module] = []
    loaded: list[nn.Module] = []
    with _noting_eval(chosen, loaded):
        model = build()
    if not isinstance(model, nn.Module):
        return model
    frozen = [part for part in loaded if not any(p.requires_grad for p in part.parameters())]
    kept = {module for part in (*chosen, *frozen) if part is not model for module in part.modules()}
    names = {module: name for name, module in model.named_modules()}
    for part in [part for part in loaded if part in names and part not in kept] if model.training else [model]:
        for module in set(part.modules()) - kept:
            module.training = True
    # Loaded before `model()`, or copied: nothing tells whether the task wants it so.
    doubtful = (part for part in names if hasattr(part, "from_pretrained") and not part.training and part not in kept)
    if part_name := next((names[part] for part in doubtful if any(p.requires_grad for p in part.parameters())), None):
        log.warning(
            "%s is in eval mode, so it trains with no dropout. Call its train() or eval() in model().", part_name
        )
    if model in chosen:
        log.warning("The task's model() called eval() on the whole model. gacc trains it in training mode.")
    return model


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Puts each module back in its own mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode meanwhile."""
    with restoring(model):
        model.eval()
        yield
