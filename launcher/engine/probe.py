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

from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.observing import Observing
from gacc.launcher.model.blocks import undisturbed
from gacc.launcher.model.metadata import reads_values
from gacc.launcher.model.modes import evaluating
from gacc.launcher.task import forward_name, has_batch_loss
from gacc.ops import fused
from gacc.ops.torch_private import FakeTensor, storage_users, tree_leaves, version

log = logging.getLogger(__name__)


class Findings(NamedTuple):
    blocks: Sequence[int]
    """The indices of the blocks to shard."""
    keep_whole: set[str]


def _counters(parameter: Tensor) -> tuple[int, int]:
    """Two counters. One moves when the parameter is changed in place, and the other while a view of it lives."""
    return version(parameter), storage_users(parameter)


class _Trial:
    """Counts the calls of each block, and finds the parameters that must stay whole."""

    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        self._block_of = {id(p): block for block in blocks for p in block.parameters()}
        self._names = {id(p): name for name, p in model.named_parameters() if p.layout == torch.strided}
        self._counters = {id(p): _counters(p) for p in model.parameters() if id(p) in self._names}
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
        self.check_counters()

    def leave_block(self, block: nn.Module, *_: object) -> None:
        self._running.pop()
        self.check_counters()

    def check_counters(self) -> None:
        """Keeps whole the parameters read since the last check that were changed, or of which a view still lives."""
        read = self._read
        self._read = {}
        for key, parameter in read.items():
            if _counters(parameter) != self._counters[key]:
                self.keep_whole.add(self._names[key])
        self._before = {key: pair for key, pair in self._before.items() if self._names[key] in self.keep_whole}

    def undo_changes(self) -> None:
        self.check_counters()
        for parameter, values in self._before.values():
            parameter.data = values

    def note_call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            self.differentiates = True
        if reads_values(func):
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in self._names:
                    self._note_read(leaf, func)

    def _note_read(self, parameter: Tensor, func: Callable[..., Any]) -> None:
        key = id(parameter)
        self._read[key] = parameter
        if key not in self._before:
            self._before[key] = parameter, parameter.detach().clone()
        is_outside_own_block = key in self._block_of and self._block_of[key] not in self._running
        is_data_attribute = getattr(func, "__self__", None) is Tensor.data  # A change through it moves no counter.
        if is_outside_own_block or is_data_attribute:
            self.keep_whole.add(self._names[key])


def _restore_attributes(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


def _run_trial(setup: Setup, blocks: Iterable[nn.Module], trial: _Trial) -> None:
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(trial.enter_block, prepend=True))
            stack.enter_context(block.register_forward_hook(trial.leave_block))
        stack.enter_context(evaluating(setup.root.model))
        batch = setup.example()
        stack.enter_context(undisturbed(setup.root.model))
        for owner in (setup.root.task, *setup.root.model.modules()):  # Counts of calls, and flags such as `is_ready`.
            attributes = getattr(owner, "__dict__", {})
            stack.callback(_restore_attributes, attributes, dict(attributes))
        stack.callback(trial.undo_changes)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if setup.config.lora.rank and setup.root.dtype != torch.float32:  # The frozen weights are in 16 bits already.
            stack.enter_context(torch.autocast("cpu", setup.root.dtype, cache_enabled=False))
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            fused.using("plain"),
            Observing(trial.note_call),
        ):
            forward = getattr(setup.root.task, forward_name(setup.root.task))
            forward(setup.root.model, batch)


def unchecked(setup: Setup) -> Findings:
    """Every block and parameter, except those whose reads cannot be intercepted: TorchScript's, and subclasses."""
    model = setup.root.model
    scripted: set[int] = set()
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            scripted.update(map(id, module.parameters()))
    keep_whole = set()
    for name, parameter in model.named_parameters():
        if id(parameter) in scripted or type(parameter) not in (nn.Parameter, FakeTensor):
            keep_whole.add(name)
    blocks = [index for index, block in enumerate(setup.blocks) if not isinstance(block, torch.jit.ScriptModule)]
    return Findings(blocks, keep_whole)


def observe(setup: Setup) -> Findings:
    """What `unchecked` finds, less what a trial forward shows to be unsafe."""
    candidates = unchecked(setup)
    blocks = {setup.blocks[index]: index for index in candidates.blocks}
    trial = _Trial(setup.root.model, blocks)
    try:
        _run_trial(setup, blocks, trial)
    except Exception as error:  # The task may need a GPU or autocast, which training will give it.
        if not trial.differentiates:
            log.warning("A trial forward on the CPU failed (%s), so every block is sharded unchecked.", error)
            return candidates
    if trial.differentiates:
        log.warning("The loss takes a gradient itself, so stage 3 shards no weights.")
        return Findings([], candidates.keep_whole)
    return Findings(_regular_blocks(setup, blocks, trial.calls), candidates.keep_whole | trial.keep_whole)


def _regular_blocks(setup: Setup, blocks: Mapping[nn.Module, int], calls: Counter[nn.Module]) -> list[int]:
    """The indices of the blocks that ran once in each pass over the model, in a list of which every block ran."""
    parents = {child: module for module in setup.root.model.modules() for child in module.children()}
    branching = {parents.get(block) for block in blocks if calls[block] == 0}
    passes = 1
    if has_batch_loss(setup.root.task):  # An encoder of pairs runs all its blocks once for each text of a sample.
        passes = min(calls.values(), default=1)
    return [index for block, index in blocks.items() if calls[block] == passes and parents.get(block) not in branching]
