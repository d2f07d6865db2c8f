"""Running autograd's backward, with hooks that send each gradient to the reducer."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.reduction import Reducer, SpanReducer
from gacc.ops import compiled, direct


@dataclass(eq=False)
class _Sink:
    """One parameter's `direct.Sink`."""

    owner: "Backward"
    reducer: Reducer | SpanReducer
    name: str
    parameter: Tensor

    def is_open(self) -> bool:
        return self.owner.graph_task == torch._C._current_graph_task_id()

    def destination(self) -> tuple[Tensor, bool]:
        return self.reducer.destination(self.name)

    def on_accumulated(self, parameter: Tensor) -> None:
        if not self.owner.is_running:  # The user's own backward, whose gradient is theirs to read or clear.
            return
        if parameter.grad is not None:
            direct.write(self, parameter.grad)
            parameter.grad = None
        if self.is_open():
            self.reducer.complete(self.name)


class Backward:
    def __init__(self, parameters: Mapping[str, nn.Parameter], reducer: Reducer) -> None:
        self.reducer = reducer
        self.is_running = False
        self.graph_task: int | None = None
        """Autograd's id of the engine's own backward, while that runs."""
        self.sinks: dict[int, _Sink] = {}
        self.strangers: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
        """By `id`, the parameters with no sink that a loss was seen to depend on."""
        self._hooks: list[tuple[dict[int, Any], int]] = []
        self._loss_scale = 1.0
        self._has_looked = False
        self.add(parameters, reducer)

    def add(self, parameters: Mapping[str, nn.Parameter], reducer: Reducer | SpanReducer) -> None:
        """Sends the gradients of `parameters` to `reducer`."""
        for name, parameter in parameters.items():
            sink = self.sinks[id(parameter)] = _Sink(self, reducer, name, parameter)
            handle = parameter.register_post_accumulate_grad_hook(sink.on_accumulated)
            self._hooks.append((handle.hooks_dict_ref(), handle.id))

    def begin_update(self, loss_scale: float) -> None:
        """Drops the gradients that an evaluation or a callback has left, as a loop's `zero_grad()` would."""
        self._loss_scale = loss_scale
        for sink, _ in self._left():
            sink.parameter.grad = None

    def run(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        eager = self.reducer.begin_backward(last)
        self._take_left()
        if output is None or not output.requires_grad:
            return
        if eager or not self._has_looked:
            self._look_at_graph(output, eager)
        for hooks, key in self._hooks:
            if len(hooks) > 1:  # The engine's hook takes the gradient away, so it goes after the user's.
                hooks[key] = hooks.pop(key)
        self.is_running = True
        try:
            with output.register_hook(self._note_task):
                output.backward(gradient)
        finally:
            self.is_running, self.graph_task = False, None

    def _left(self) -> list[tuple[_Sink, Tensor]]:
        """The gradients that the user's own code has left in `.grad`."""
        with torch._C.DisableTorchFunctionSubclass():
            return [(sink, grad) for sink in self.sinks.values() if (grad := sink.parameter.grad) is not None]

    def _take_left(self) -> None:
        """Adds to the update what the loss has left, as a plain loop does."""
        for sink, gradient in self._left():
            direct.write(sink, gradient.detach().float() * self._loss_scale)
            sink.parameter.grad = None

    def _look_at_graph(self, output: Tensor, eager: bool) -> None:
        reached, hidden = leaves(output)
        if eager and not hidden:
            self.reducer.expect({self.sinks[key].name for key in reached.keys() & self.sinks.keys()})
        for key in reached.keys() - self.sinks.keys():
            if isinstance(leaf := reached[key], nn.Parameter):
                self.strangers[key] = leaf
        self._has_looked = True

    def _note_task(self, _: Tensor) -> None:
        self.graph_task = torch._C._current_graph_task_id()


def install_direct_writes(setup: Setup, sinks: Mapping[int, direct.Sink]) -> None:
    """Makes each trained Linear and Embedding write its gradient straight into its sink."""
    in_compiled = {module for block in setup.compiled for module in block.modules()}
    for module in setup.root.model.modules():
        if isinstance(module, nn.Linear | nn.Embedding) and id(module._parameters.get("weight")) in sinks:
            install = compiled.install if module in in_compiled else direct.install
            install(module, sinks)


def leaves(output: Tensor) -> tuple[dict[int, Tensor], bool]:
    """The leaves under `output`, by `id`, and whether there may be more.

    Reentrant checkpointing builds its part of the graph only during backward, so it hides leaves.
    """
    found: dict[int, Tensor] = {}
    hidden = False
    stack: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(stack)
    while stack:
        node = stack.pop()
        if hasattr(node, "variable"):
            found[id(node.variable)] = node.variable
        elif "Checkpoint" in type(node).__name__:
            hidden = True
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                stack.append(following)
    return found, hidden
