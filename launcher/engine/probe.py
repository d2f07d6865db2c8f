"""One trial forward, which shows what stage 3 can shard safely in a model that its task built whole.

Gathering is a collective, so every rank must do it at the same points. Branches, layers that run twice and weights
that are read from outside their block may depend on the data. A view of a weight would not survive its being freed.
Whatever the trial does to the weights, and to the attributes of the task and its modules, is undone.
"""

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gacc.launcher.engine.interface import Setup
from gacc.launcher.model.blocks import undisturbed
from gacc.launcher.model.metadata import reads_values
from gacc.launcher.model.modes import evaluating
from gacc.launcher.task import forward_name, has_batch_loss
from gacc.ops import fused

log = logging.getLogger(__name__)


class Findings(NamedTuple):
    blocks: Sequence[int]
    """The indices of the blocks to shard."""
    keep_whole: set[str]


def _marks(parameter: Tensor) -> tuple[int, int]:
    """What moves when a parameter is changed in place, or while a view of it lives."""
    return parameter._version, torch._C._storage_Use_Count(parameter.untyped_storage()._cdata)


class _Trial(TorchFunctionMode):
    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self._block_of = {id(p): block for block in blocks for p in block.parameters()}
        self._names = {id(p): name for name, p in model.named_parameters() if p.layout == torch.strided}
        self._marks = {id(p): _marks(p) for p in model.parameters() if id(p) in self._names}
        self._running: list[nn.Module] = []
        self._read: dict[int, Tensor] = {}
        self._before: dict[int, tuple[Tensor, Tensor]] = {}
        """The parameters that the forward may have changed, each with its first values."""
        self.calls: Counter[nn.Module] = Counter()
        self.keep_whole: set[str] = set()
        self.differentiates = False

    def enter_block(self, block: nn.Module, *_: object) -> None:
        self.calls[block] += 1
        self._running.append(block)
        self.check_marks()

    def leave_block(self, block: nn.Module, *_: object) -> None:
        self._running.pop()
        self.check_marks()

    def check_marks(self) -> None:
        read, self._read = self._read, {}
        self.keep_whole.update(self._names[key] for key, p in read.items() if _marks(p) != self._marks[key])
        self._before = {key: pair for key, pair in self._before.items() if self._names[key] in self.keep_whole}

    def undo_changes(self) -> None:
        self.check_marks()
        for parameter, values in self._before.values():
            parameter.data = values

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self.differentiates |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        for leaf in tree_leaves((args, kwargs)) if reads_values(func) else ():
            if (name := self._names.get(id(leaf))) is None:
                continue
            self._read[id(leaf)] = leaf
            if id(leaf) not in self._before:
                self._before[id(leaf)] = leaf, leaf.detach().clone()
            strays = id(leaf) in self._block_of and self._block_of[id(leaf)] not in self._running
            if strays or getattr(func, "__self__", None) is Tensor.data:  # Changes through that move no version.
                self.keep_whole.add(name)
        return func(*args, **(kwargs or {}))


def _reset(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


def _run(setup: Setup, blocks: Iterable[nn.Module], trial: _Trial) -> None:
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(trial.enter_block, prepend=True))
            stack.enter_context(block.register_forward_hook(trial.leave_block))
        stack.enter_context(evaluating(setup.root.model))
        batch = setup.example()
        stack.enter_context(undisturbed(setup.root.model))
        for owner in (setup.root.task, *setup.root.model.modules()):  # Counts of calls, and flags such as `is_ready`.
            attributes = getattr(owner, "__dict__", {})
            stack.callback(_reset, attributes, dict(attributes))
        stack.callback(trial.undo_changes)
        quiet = warnings.catch_warnings(action="ignore")
        with quiet, torch.no_grad(), torch.compiler.set_stance("force_eager"), fused.using("plain"), trial:
            getattr(setup.root.task, forward_name(setup.root.task))(setup.root.model, batch)


def unchecked(setup: Setup) -> Findings:
    """Every block and parameter, except those whose reads cannot be watched: TorchScript's, and subclasses."""
    model = setup.root.model
    scripted = {id(p) for m in model.modules() if isinstance(m, torch.jit.ScriptModule) for p in m.parameters()}
    plain = nn.Parameter, torch._subclasses.FakeTensor
    return Findings(
        [index for index, block in enumerate(setup.blocks) if not isinstance(block, torch.jit.ScriptModule)],
        {name for name, p in model.named_parameters() if id(p) in scripted or type(p) not in plain},
    )


def observe(setup: Setup) -> Findings:
    indices, whole = unchecked(setup)
    model, blocks = setup.root.model, {setup.blocks[index]: index for index in indices}
    trial = _Trial(model, blocks)
    try:
        _run(setup, blocks, trial)
    except Exception as error:  # The task may need a GPU or autocast, which training will give it.
        if not trial.differentiates:
            log.warning("A trial forward on the CPU failed (%s), so every block is sharded unchecked.", error)
            return Findings(indices, whole)
    if trial.differentiates:
        log.warning("The loss takes a gradient itself, so stage 3 shards no weights.")
        return Findings([], whole)
    parents = {child: module for module in model.modules() for child in module.children()}
    branching = {parents.get(block) for block in blocks if not trial.calls[block]}
    # An encoder of pairs runs all its blocks once for each text of a sample.
    passes = min(trial.calls.values(), default=1) if has_batch_loss(setup.root.task) else 1
    safe = [i for block, i in blocks.items() if trial.calls[block] == passes and parents.get(block) not in branching]
    return Findings(safe, whole | trial.keep_whole)
