"""Stage 3's trial forward for a meta build whose loss was not written for one, such as a subclass's own `loss`.

Every rank must gather the same weights in the same order, and a view of a weight must not outlive its gather. For a
model with values, `engine/probe.py` finds what breaks those rules. Here it runs on a copy with fake weights, and what
it finds goes into `sharding.keep_whole`.

A loss that reads no tensor's value on the host, and draws no random number there, does the same on every rank. Its
embeddings, and blocks that it runs twice, are sharded like any other. Those of any other loss stay whole.
"""

import contextlib
import copy
import glob
import logging
import pickle
import random
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gacc.launcher.assembly import fakes
from gacc.launcher.distributed.mesh import SHARDS
from gacc.launcher.engine import probe
from gacc.launcher.engine.interface import Setup
from gacc.launcher.model import meta
from gacc.launcher.model.root import Root
from gacc.launcher.task import Batch, forward_name
from gacc.launcher.task.abilities import HasMetrics, supports, traits
from gacc.ops import fused
from gacc.ops.torch_private import FakeTensor, tree_leaves, tree_map_only

_UNPREDICTABLE = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"),
    *("grad", "backward"),
}
"""The torch functions that give Python a tensor's values, or that run a backward inside the loss."""
_DEPTH = 5
"""How many attributes and items deep a task is searched for what the trial left in it."""
_LARGEST_CONTAINER = 1000
"""A longer list or dict is taken for data, and is not searched."""


def restrict_sharding(whole: Setup, batch: Batch | None = None) -> Setup:
    """The setup, with `sharding` settings that keep whole what the task's loss cannot bear to have sharded.

    The trial is on `batch`, which may be on the meta device, or else on the first training sample.
    """
    task = whole.root.task
    if not (traits(task).needs_trial and meta.defers(task)) or whole.mesh.size(*SHARDS[None]) == 1:
        return whole
    setup = _with_fake_weights(whole, whole.example() if batch is None else batch)
    # Every rank makes the trial, as the loss may hold a collective, and all go by the first one's result.
    names, is_steady = whole.mesh.world.gather(_try(setup))[0]
    settings = whole.config.sharding
    overrides: dict[str, Any] = {"sharding.keep_whole": [*settings.keep_whole, *map(glob.escape, names)]}
    if settings.embeddings == "auto":
        overrides["sharding.embeddings"] = is_steady
    return replace(whole, config=whole.config.override(overrides))


def _try(setup: Setup) -> tuple[list[str], bool]:
    """The parameters to keep whole, and whether the loss does the same whatever the data."""
    with rolled_back(setup.root.task), fakes.without_error_logs(), setup.root.autocast(), _ValueReads() as reads:
        found = probe.observe(setup)
        is_steady = _runs_without_draws(setup) and not reads.seen
    names = set(found.keep_whole)
    if not is_steady:
        unsafe = [block for index, block in enumerate(setup.blocks) if index not in found.blocks]
        parameters = {parameter for block in unsafe for parameter in block.parameters()}
        names.update(name for name, parameter in setup.root.model.named_parameters() if parameter in parameters)
    return sorted(names), is_steady


def _with_fake_weights(whole: Setup, batch: Batch) -> Setup:
    """A setup for a copy of the model. The batch keeps its values, if it has any, so the loss may branch on them."""
    model, blocks = copy.deepcopy((whole.root.model, whole.blocks))
    with fakes.faking():
        fakes.fake_model(model, {})
        batch = tree_map_only(Tensor, lambda tensor: fakes.fake_like(tensor) if tensor.is_meta else tensor, batch)
    root = Root(whole.root.task, model, torch.device("cpu"), whole.root.dtype)
    return replace(whole, root=root, blocks=blocks, example=lambda: copy.copy(batch))


def _runs_without_draws(setup: Setup) -> bool:
    """Runs the loss in training mode, and the metrics. False if one fails, or moves Python's or NumPy's generator."""
    task = setup.root.task
    model = setup.root.model
    before = _host_generators()
    quiet = warnings.catch_warnings(action="ignore")
    try:
        with quiet, torch.no_grad(), torch.compiler.set_stance("force_eager"), fused.using("plain"):
            getattr(task, forward_name(task))(model, setup.example())
            if supports(task, HasMetrics):
                task.metrics(model.eval(), setup.example())
    except Exception:  # It may need values or a GPU, which training will give it.
        return False
    return _host_generators() == before


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _ValueReads(TorchFunctionMode):
    """Notes whether values are read on the host. A call that needs a fake tensor's values gets zeros, and goes on."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _UNPREDICTABLE:
            self.seen = True
        try:
            return func(*args, **kwargs)
        except Exception:
            if not any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs))):
                raise
        self.seen = True
        args, kwargs = tree_map_only(FakeTensor, _zeros_like, (args, kwargs))
        return func(*args, **kwargs)


def _zeros_like(fake: Tensor) -> Tensor:
    """Real zeros that take the memory of one element."""
    return torch.zeros((), dtype=fake.dtype, device="cpu").expand(fake.shape)


@contextlib.contextmanager
def rolled_back(task: object) -> Iterator[None]:
    """Restores the task's attributes, and every list or dict inside it that has come to hold a fake tensor."""
    attributes = getattr(task, "__dict__", {})
    containers = (value for value in _inside(task, _DEPTH) if isinstance(value, dict | list | deque))
    snapshots = [(container, copy.copy(container)) for container in containers]
    try:
        yield
    finally:
        for container, before in snapshots:
            if container is attributes or any(isinstance(value, FakeTensor) for value in _inside(container, _DEPTH)):
                container.clear()
                if isinstance(container, dict):
                    container.update(before)
                else:
                    container.extend(before)


def _inside(value: object, depth: int) -> Iterator[object]:
    """A value, and those that its items and attributes lead to."""
    if isinstance(value, dict | list | tuple | deque):
        if len(value) > _LARGEST_CONTAINER:
            return
        children = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, type | Tensor | ModuleType | logging.Logger):
        children = []
    else:
        children = [vars(value)] if hasattr(value, "__dict__") else []
    yield value
    if depth > 0:
        for child in children:
            yield from _inside(child, depth - 1)
