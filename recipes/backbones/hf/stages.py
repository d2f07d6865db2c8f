"""The pipeline stages of a `transformers` model.

A stage runs the model's own forward, so masks, positions and scales are made as the library makes them. Meanwhile the
modules of the other stages give way to stand-ins that do no work.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.ops.direct import compute_dtype
from gacc.recipes.backbones import stack
from gacc.recipes.backbones.hf.dataflow import Flow, Plan, Unsplittable, hidden_of, with_hidden
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.backbones.stage import Stage


class _NoEmbedding(nn.Module):
    """Gives each token a row of the right shape. Rows differ, so that a trial of one stage can tell tokens apart."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def forward(self, ids: Tensor) -> Tensor:
        rows = torch.sin((ids[..., None] + 1) * torch.arange(1, self._width + 1, device=ids.device).sqrt())
        return rows.to(compute_dtype(rows))


class _NoLayer(nn.Module):
    """Passes the hidden states on with no graph, and keeps them for the stage to take."""

    def __init__(self, layer: nn.Module, outputs: int | None) -> None:
        super().__init__()
        for name, value in vars(layer).items():  # The loop over the layers may ask for their kind.
            if isinstance(value, str | int) and not name.startswith("_"):
                setattr(self, name, value)
        self._outputs = outputs
        self.taken: list[Tensor] | None = None

    def forward(self, *arguments: Any, **options: Any) -> Any:
        hidden = hidden_of(arguments, options)
        if self.taken is not None:
            self.taken.append(hidden)
        if self._outputs is None:
            return hidden.detach()
        return hidden.detach(), *[None] * (self._outputs - 1)


class Runs(NamedTuple):
    """The two ways in which the backbone runs a model on a batch."""

    layers: Callable[[nn.Module, Batch], object]
    outputs: Callable[[nn.Module, Batch], Outputs]


class HfStage(Stage):
    """The layers `start` to `stop`. Every stage holds what the plan does not name, such as rotary tables."""

    model: nn.Module

    def __init__(self, model: nn.Module, plan: Plan, flow: Flow, start: int, stop: int, runs: Runs) -> None:
        super().__init__()
        object.__setattr__(self, "model", model)  # Past Module.__setattr__: it must not become a child.
        self._runs = runs
        layers = list(model.get_submodule(plan.layers).children())
        self._first = f"{plan.layers}.{start}"
        self._next = f"{plan.layers}.{stop}"

        self._stand_ins: dict[str, nn.Module] = {}
        for index, layer in enumerate(layers):
            if not start <= index < stop:
                self._stand_ins[f"{plan.layers}.{index}"] = _NoLayer(layer, flow.outputs[index])
        if start > 0 and flow.reads_embedding.isdisjoint(range(start, stop)):
            embedding: Any = model.get_submodule(plan.embedding)
            self._stand_ins[plan.embedding] = _NoEmbedding(embedding.embedding_dim)
        if stop < len(layers):
            self._stand_ins |= {name: nn.Identity() for name in plan.after}

        self.held = nn.ModuleList()
        self.loose = nn.Module()
        self._hold(model, "")

    def _hold(self, module: nn.Module, prefix: str) -> None:
        """Makes all of a module that has no stand-in a part of this stage."""
        for name, parameter in module.named_parameters(recurse=False):
            self.loose.register_parameter(f"{prefix}{name}".replace(".", "/"), parameter)
        for name, buffer in module.named_buffers(recurse=False):
            self.loose.register_buffer(f"{prefix}{name}".replace(".", "/"), buffer)
        for name, child in module.named_children():
            path = prefix + name
            if any(other.startswith(f"{path}.") for other in self._stand_ins):
                self._hold(child, f"{path}.")
            elif path not in self._stand_ins:
                self.held.append(child)

    @contextlib.contextmanager
    def alone(self, hidden: Tensor | None = None) -> Iterator[nn.Module]:
        """The model with only this stage's modules. Its first layer gets `hidden`, if that is given."""

        def give_hidden(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
            assert hidden is not None
            return with_hidden(hidden, arguments, options)

        with contextlib.ExitStack() as undo:
            for name, stand_in in self._stand_ins.items():
                path, _, own_name = name.rpartition(".")
                parent = self.model.get_submodule(path)
                undo.callback(setattr, parent, own_name, getattr(parent, own_name))
                setattr(parent, own_name, stand_in)
            if hidden is not None:
                first = self.model.get_submodule(self._first)
                undo.enter_context(first.register_forward_pre_hook(give_hidden, with_kwargs=True, prepend=True))
            yield self.model

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        following = self._stand_ins[self._next]
        assert isinstance(following, _NoLayer)
        following.taken = []
        try:
            with self.alone(hidden) as model:
                self._runs.layers(model, batch)
            return following.taken[0]
        finally:
            following.taken = None

    def outputs(self, hidden: Tensor | None, batch: Batch) -> Outputs:
        with self.alone(hidden) as model:
            return self._runs.outputs(model, batch)


def _nearest_cuts(wanted: Sequence[int], allowed: Sequence[int]) -> list[int]:
    """For each wanted cut, the nearest allowed one that follows the last and leaves enough for the rest."""
    cuts = []
    left = list(allowed)
    for index, ideal in enumerate(wanted):
        still_needed = len(wanted) - index - 1
        cut = min((abs(each - ideal), each) for each in left[: len(left) - still_needed])[1]
        cuts.append(cut)
        left = [each for each in left if each > cut]
    return cuts


def split(model: nn.Module, plan: Plan, flow: Flow, count: int, costs: stack.Costs, runs: Runs) -> list[HfStage]:
    layers = len(flow.outputs)
    wanted = list(accumulate(stack.balance(layers, count, costs)))[:-1]
    if len(flow.cuts) < len(wanted):
        raise Unsplittable(
            f"its layers pass on more than their hidden states, such as shared keys, which allows at most "
            f"pipeline.stages={len(flow.cuts) + 1}"
        )
    bounds = [0, *_nearest_cuts(wanted, sorted(flow.cuts)), layers]
    return [HfStage(model, plan, flow, start, stop, runs) for start, stop in pairwise(bounds)]
