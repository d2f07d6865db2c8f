"""One trial forward, which shows the blocks that stage 3 can shard safely.

A sharded block is gathered when it is called, so every rank must call it, and nothing else may read its
weights. Branches, layers that run twice and weights read from outside do not meet that.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gacc.launcher.engine.interface import Setup
from gacc.ops import fused

log = logging.getLogger(__name__)

_METADATA = {getattr(torch.Tensor, name) for name in ("shape", "dtype", "device", "requires_grad", "ndim")}


class _Reads(TorchFunctionMode):
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self._homes = {id(p): block for block in blocks for p in block.parameters()}
        self._running: list[nn.Module] = []
        self.calls: Counter[nn.Module] = Counter()
        self.strays: set[int] = set()

    def enter_block(self, block: nn.Module, *_: object) -> None:
        self.calls[block] += 1
        self._running.append(block)

    def leave_block(self, *_: object) -> None:
        self._running.pop()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__self__", None) not in _METADATA:
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in self._homes and self._homes[id(leaf)] not in self._running:
                    self.strays.add(id(leaf))
        return func(*args, **(kwargs or {}))


def observe(setup: Setup) -> tuple[list[int], set[str]]:
    """The indices of the blocks to shard, and the names of their parameters that must stay whole."""
    model, blocks = setup.root.model, setup.blocks
    reads = _Reads(blocks)
    hooks = [block.register_forward_pre_hook(reads.enter_block) for block in blocks]
    hooks += [block.register_forward_hook(reads.leave_block) for block in blocks]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        batch = setup.example()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), fused.using("plain"), reads:
            setup.root.task.loss(model, batch)
    except Exception as error:  # The task may need a GPU or autocast, which training will give it.
        log.warning("A trial forward on the CPU failed (%s), so every block is sharded unchecked.", error)
        return list(range(len(blocks))), set()
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    parents = {child: module for module in model.modules() for child in module.children()}
    branching = {parents.get(block) for block in blocks if not reads.calls[block]}
    safe = [i for i, block in enumerate(blocks) if reads.calls[block] == 1 and parents.get(block) not in branching]
    return safe, {name for name, p in model.named_parameters() if id(p) in reads.strays}
