"""Running autograd's backward, with hooks that send each gradient to the reducer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.reduction import Reducer, SpanReducer
from gacc.launcher.model import logits
from gacc.launcher.task import is_shipped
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
        if parameter.grad is not None:
            direct.write(self, parameter.grad)
            parameter.grad = None
        if self.is_open():
            self.reducer.complete(self.name)


class Backward:
    def __init__(self, parameters: Mapping[str, nn.Parameter], reducer: Reducer) -> None:
        self.reducer = reducer
        self.graph_task: int | None = None
        """Autograd's id of the engine's own backward, while that runs."""
        self.sinks: dict[int, _Sink] = {}
        self.add(parameters, reducer)

    def add(self, parameters: Mapping[str, nn.Parameter], reducer: Reducer | SpanReducer) -> None:
        """Sends the gradients of `parameters` to `reducer`."""
        for name, parameter in parameters.items():
            sink = self.sinks[id(parameter)] = _Sink(self, reducer, name, parameter)
            parameter.register_post_accumulate_grad_hook(sink.on_accumulated)

    def run(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        eager = self.reducer.begin_backward(last)
        if output is not None and output.requires_grad:
            if eager:
                reached, hidden = leaves(output)
                if not hidden:
                    self.reducer.expect({self.sinks[key].name for key in reached & self.sinks.keys()})
            try:
                with output.register_hook(self._note_task):
                    output.backward(gradient)
            finally:
                self.graph_task = None

    def _note_task(self, _: Tensor) -> None:
        self.graph_task = torch._C._current_graph_task_id()


def install_direct_writes(setup: Setup, sinks: Mapping[int, direct.Sink]) -> None:
    """Makes each Linear and Embedding write its gradient straight into its sink, and a user's wide head wait."""
    in_compiled, in_blocks = ({m for block in each for m in block.modules()} for each in (setup.compiled, setup.blocks))
    for module in (each for each in setup.root.model.modules() if isinstance(each, nn.Linear | nn.Embedding)):
        trains = id(module._parameters.get("weight")) in sinks
        if module in in_compiled:
            if trains:
                compiled.install(module, sinks)
        elif logits.is_wide(module) and module not in in_blocks and not is_shipped(setup.root.task):
            direct.install(module, sinks, logits.DeferringLinear)
        elif trains:
            direct.install(module, sinks)


def leaves(output: Tensor) -> tuple[set[int], bool]:
    """The `id` of each leaf under `output`, and whether there may be more.

    Reentrant checkpointing builds its part of the graph only during backward, so it hides leaves.
    """
    found, hidden = set(), False
    stack: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(stack)
    while stack:
        node = stack.pop()
        if hasattr(node, "variable"):
            found.add(id(node.variable))
        elif "Checkpoint" in type(node).__name__:
            hidden = True
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                stack.append(following)
    return found, hidden
