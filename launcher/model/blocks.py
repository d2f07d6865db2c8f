"""The repeated modules that are sharded, compiled or recomputed one at a time."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gacc.launcher.errors import InputError
from gacc.launcher.model import dropout
from gacc.launcher.task import Task, has_method
from gacc.ops.compiled import compile_block

log = logging.getLogger(__name__)

_Place = tuple[nn.Module, str]
"""A buffer's module and name."""


def _entries(module: nn.Module, container: type[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, container) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if any(True for _ in child.parameters()):
                yield child
        else:
            yield from _entries(child, container)


def listed(model: nn.Module) -> list[nn.Module]:
    """A model's default blocks: the entries of its outermost module lists, else those of its Sequentials."""
    return list(dict.fromkeys(list(_entries(model, nn.ModuleList)) or _entries(model, nn.Sequential)))


def find(task: Task, model: nn.Module) -> list[nn.Module]:
    if not has_method(task, "blocks"):
        return listed(model)
    blocks = list(dict.fromkeys(task.blocks(model)))
    modules = set(model.modules())
    if not all(block in modules for block in blocks):
        raise InputError("The task's `blocks(model)` must return modules that are part of that model.")
    if idle := [type(block).__name__ for block in blocks if type(block) in (nn.ModuleList, nn.ModuleDict)]:
        raise InputError(f"The task's `blocks(model)` holds a {idle[0]}, which is never called. Return its entries.")
    return blocks


def versions(args: Sequence[object], kwargs: Mapping[str, object]) -> list[int]:
    """The version counters of a call's tensor arguments, which move when it changes one in place."""
    return [x._version for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and not x.is_inference()]


@contextlib.contextmanager
def _rewound(earlier: Mapping[_Place, Tensor]) -> Iterator[None]:
    present = {(module, name): module._buffers[name] for module, name in earlier}
    for (module, name), buffer in earlier.items():
        module._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for (module, name), kept in present.items():
            module._buffers[name] = kept


def _recompute(name: str, forward: Callable[..., Any], state: Sequence[_Place], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a block under checkpointing. Its second run starts from the first one's `state`, and leaves no trace."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    earlier = {(module, key): module.get_buffer(key).clone() for module, key in state}
    runs, again = itertools.count(), dropout.repeatable(forward)

    def run(_: Tensor, *args: Any) -> Any:
        if not next(runs):
            return forward(*args, **kwargs)
        with _rewound(earlier):
            return again(*args, **kwargs)

    before = versions(args, kwargs)
    # `checkpoint` rewinds a GPU's generator only if a positional argument is on that GPU, and the block may have none.
    on_device = torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu")
    output = checkpoint(run, on_device, *args, use_reentrant=False)
    if versions(args, kwargs) != before:
        raise InputError(
            f"activation_checkpointing=true cannot run {name or 'the model'} again: it changes its input in place. "
            "Take out the in-place operation, such as inplace=True, or leave it out of the task's `blocks`."
        )
    return output


def _state(block: nn.Module) -> list[_Place]:
    """The buffers that a forward may move, such as running means. Larger ones, such as masks, are taken as fixed."""
    return [(m, key) for m in block.modules() for key, buffer in m.named_buffers(recurse=False) if buffer.dim() < 2]


def undisturbed(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Undoes what the forwards that it encloses do to a model's running statistics."""
    return _rewound({(module, key): module.get_buffer(key) for module, key in _state(model)})


def _has_script(block: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in block.modules())


def wrap(model: nn.Module, blocks: Sequence[nn.Module], compiled: bool, recomputed: bool) -> list[nn.Module]:
    """Compiles or recomputes each block by replacing its `forward`, which keeps names. Returns the compiled ones."""
    if not blocks and (compiled or recomputed):
        log.warning("The model has no module list and the task no `blocks`, so the whole model is one block.")
        blocks = [model]
    names = {module: name for name, module in model.named_modules()}
    if (compiled or recomputed) and (scripted := [block for block in blocks if _has_script(block)]):
        log.warning("%d block(s) hold TorchScript, so they are neither compiled nor recomputed.", len(scripted))
        blocks = [block for block in blocks if block not in scripted]
    for block in blocks:
        if compiled:
            block.forward = compile_block(block)
        if recomputed:
            block.forward = functools.partial(_recompute, names[block], block.forward, _state(block))
    return list(blocks) if compiled else []
