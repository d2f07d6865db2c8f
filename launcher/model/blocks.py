"""The repeated modules that are sharded, compiled or recomputed one at a time."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gacc.launcher.errors import InputError
from gacc.launcher.task import Task

log = logging.getLogger(__name__)


def _entries(module: nn.Module, container: type[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, container) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if any(True for _ in child.parameters()):
                yield child
        else:
            yield from _entries(child, container)


def find(task: Task, model: nn.Module) -> list[nn.Module]:
    """The task's choice, else the entries of the outermost module lists, else those of Sequentials."""
    if not hasattr(task, "blocks"):
        return list(dict.fromkeys(list(_entries(model, nn.ModuleList)) or _entries(model, nn.Sequential)))
    blocks = list(dict.fromkeys(task.blocks(model)))
    modules = set(model.modules())
    if not all(block in modules for block in blocks):
        raise InputError("The task's `blocks(model)` must return modules that are part of that model.")
    return blocks


def _recompute(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def wrap(model: nn.Module, blocks: Sequence[nn.Module], compiled: bool, recomputed: bool) -> list[nn.Module]:
    """Replaces each block's `forward`, which leaves names alone. Returns the modules that are compiled."""
    if not blocks and (compiled or recomputed):
        log.warning("The model has no module list and the task no `blocks`, so the whole model is one block.")
        blocks = [model]
    for block in blocks:
        if compiled:
            block.forward = torch.compile(block.forward)
        if recomputed:
            block.forward = functools.partial(_recompute, block.forward)
    return list(blocks) if compiled else []
