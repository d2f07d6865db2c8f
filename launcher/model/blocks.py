"""The repeated modules that are sharded, compiled or recomputed one at a time."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gacc.launcher.errors import InputError
from gacc.launcher.model import dropout
from gacc.launcher.task import Task
from gacc.launcher.task.abilities import HasBlocks, supports
from gacc.ops.compiled import CompiledForward
from gacc.ops.torch_private import own_buffers, version

log = logging.getLogger(__name__)

_Place = tuple[nn.Module, str]
"""A buffer's module and name."""


def _entries(module: nn.Module, container: type[nn.Module]) -> Iterator[nn.Module]:
    """The entries with parameters of the outermost modules of the class `container`."""
    for child in module.children():
        is_entry = isinstance(module, container) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not is_entry:
            yield from _entries(child, container)
        elif list(child.parameters()):
            yield child


def listed(model: nn.Module) -> list[nn.Module]:
    """A model's default blocks: the entries of its outermost module lists, else those of its Sequentials."""
    entries = list(_entries(model, nn.ModuleList))
    if not entries:
        entries = list(_entries(model, nn.Sequential))
    return list(dict.fromkeys(entries))


def find(task: Task, model: nn.Module) -> list[nn.Module]:
    """The task's own blocks, checked, or else the default ones."""
    if not supports(task, HasBlocks):
        return listed(model)
    blocks = list(dict.fromkeys(task.blocks(model)))
    if not set(model.modules()).issuperset(blocks):
        raise InputError("The task's `blocks(model)` must return modules that are part of that model.")
    for block in blocks:
        if type(block) in (nn.ModuleList, nn.ModuleDict):
            raise InputError(
                f"The task's `blocks(model)` holds a {type(block).__name__}, which is never called. Return its entries."
            )
    return blocks


def _versions(args: Sequence[object], kwargs: Mapping[str, object]) -> list[int]:
    """The version counters of a call's tensor arguments, which move when it changes one in place."""
    return [version(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and not x.is_inference()]


def _running_statistics(block: nn.Module) -> list[_Place]:
    """The buffers that a forward may change, such as running means. Matrices, such as masks, are taken as fixed."""
    places = []
    for module in block.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dim() < 2:
                places.append((module, name))
    return places


@contextlib.contextmanager
def _with_copies_of(buffers: Mapping[_Place, Tensor]) -> Iterator[None]:
    """Puts a copy of each tensor in its place meanwhile, so that what is written to it is thrown away."""
    present = {(module, name): own_buffers(module)[name] for module, name in buffers}
    for (module, name), buffer in buffers.items():
        own_buffers(module)[name] = buffer.clone()
    try:
        yield
    finally:
        for (module, name), buffer in present.items():
            own_buffers(module)[name] = buffer


def undisturbed(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Undoes what the forwards that it encloses do to a model's running statistics."""
    return _with_copies_of({(module, name): module.get_buffer(name) for module, name in _running_statistics(model)})


def _recompute(
    name: str, forward: Callable[..., Any], statistics: Sequence[_Place], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a block under checkpointing. Its second run has the first one's statistics and masks, and changes none."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    first_statistics = {(module, key): module.get_buffer(key).clone() for module, key in statistics}
    repeat = dropout.repeatable(forward)
    has_run = False

    def run(_: Tensor, *args: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return forward(*args, **kwargs)
        with _with_copies_of(first_statistics):
            return repeat(*args, **kwargs)

    versions_before = _versions(args, kwargs)
    # `checkpoint` rewinds a GPU's generator only if a positional argument is on that GPU, and the block may have none.
    on_device = torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu")
    output = checkpoint(run, on_device, *args, use_reentrant=False)
    if _versions(args, kwargs) != versions_before:
        raise InputError(
            f"activation_checkpointing=true cannot run {name or 'the model'} again: it changes its input in place. "
            "Take out the in-place operation, such as inplace=True, or leave it out of the task's `blocks`."
        )
    return output


def _has_script(block: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in block.modules())


def wrap(model: nn.Module, blocks: Sequence[nn.Module], compiled: bool, recomputed: bool) -> list[nn.Module]:
    """Compiles or recomputes each block, and returns the compiled ones.

    It replaces the block's `forward`. A wrapping module would change the parameters' names, which checkpoints store.
    """
    if not compiled and not recomputed:
        return []
    if not blocks:
        log.warning("The model has no module list and the task no `blocks`, so the whole model is one block.")
        blocks = [model]
    eager_blocks = [block for block in blocks if not _has_script(block)]
    scripted = len(blocks) - len(eager_blocks)
    if scripted:
        log.warning("%d block(s) hold TorchScript, so they are neither compiled nor recomputed.", scripted)
    names = {module: name for name, module in model.named_modules()}
    for block in eager_blocks:
        if compiled:
            block.forward = CompiledForward(block)
        if recomputed:
            block.forward = functools.partial(_recompute, names[block], block.forward, _running_statistics(block))
    return eager_blocks if compiled else []
