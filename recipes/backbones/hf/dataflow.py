"""Where a `transformers` model may be cut into pipeline stages.

Its `base_model_pp_plan` names the embedding, the layers and the final norm. It does not say that a layer reuses the
keys of an earlier one, or reads the embedding again. So one forward on fake tensors shows what each layer depends on.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gacc.launcher.assembly import fakes
from gacc.launcher.engine.backward import leaves
from gacc.launcher.engine.observing import Observing
from gacc.recipes.backbones.hf import routers, trials


class Unsplittable(Exception):
    """Why a model cannot be cut into stages."""


class Plan(NamedTuple):
    """A `base_model_pp_plan`, as names in the whole model."""

    embedding: str
    layers: str
    after: list[str]
    """The modules that follow the last layer, up to the head."""


def plan_of(model: Any) -> Plan:
    config = model.config.get_text_config()
    planned = list(getattr(config, "base_model_pp_plan", None) or ())
    if not planned:
        raise Unsplittable("transformers has no base_model_pp_plan for it")
    names = {module: name for name, module in model.named_modules()}
    embedding = names.get(model.get_input_embeddings(), "")
    body = embedding.rpartition(".")[0]
    children = dict(model.get_submodule(body).named_children())
    present = [children[name] for name in planned if name in children]
    lists = [index for index, module in enumerate(present) if isinstance(module, nn.ModuleList)]
    head = model.get_output_embeddings()
    if len(lists) != 1 or not embedding or head not in names:
        raise Unsplittable("its base_model_pp_plan does not name its layers")
    after = [names[module] for module in (*present[lists[0] + 1 :], head)]
    return Plan(embedding, names[present[lists[0]]], after)


@dataclass
class Flow:
    """What passes between a model's layers, beside the hidden states."""

    cuts: set[int]
    """The layers before which nothing else passes."""
    reads_embedding: set[int] = field(default_factory=set)
    """The layers that depend on the embedding other than through the layer before."""
    outputs: dict[int, int | None] = field(default_factory=dict)
    """The length of the tuple that each layer returns, or None if it returns a tensor."""


def hidden_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The hidden states among a layer's arguments."""
    return arguments[0] if arguments else options.get("hidden_states")


def with_hidden(hidden: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    if arguments:
        return (hidden, *arguments[1:]), options
    return arguments, options | {"hidden_states": hidden}


def _tensors_in(value: object, depth: int = 5) -> Iterator[Tensor]:
    """Also those in the objects that layers leave things in for each other."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        inner = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for each in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _tensors_in(each, depth - 1)


class _Watcher:
    """Cuts the graph before each layer, so that whatever else a layer's result reaches has gone around the cut."""

    def __init__(self, layers: nn.ModuleList, embedding: nn.Module) -> None:
        self.flow = Flow(set(range(1, len(layers))))
        self.calls: list[int] = []
        self._own = [set(map(id, layer.parameters())) for layer in layers]
        self._embedding = set(map(id, embedding.parameters()))
        self._makers: dict[int, int] = {}
        """By the `id` of a tensor, the first layer that holds it, took it as its input, or left it for a later one."""
        self._alive: list[Tensor] = []
        self._given: list[Tensor] = []
        """The tensors that the running layer was called with."""
        for index in reversed(range(len(layers))):
            self._makers |= dict.fromkeys(self._own[index], index)

    def enter(self, index: int, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        hidden = hidden_of(arguments, options)
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
            raise Unsplittable("its layers do not take one tensor of hidden states")
        self.calls.append(index)
        if index > 0:
            self.note_needs(index - 1, hidden)
        self._given = list(_tensors_in((arguments, options)))
        cut = hidden.detach().requires_grad_()
        self._note_maker(cut, index)
        return with_hidden(cut.clone(), arguments, options)

    def leave(self, index: int, _: nn.Module, arguments: tuple[Any, ...], options: Any, output: object) -> None:
        self.flow.outputs[index] = len(output) if isinstance(output, tuple) else None
        further = list(_tensors_in(output))[1:]
        left_in_arguments = [x for x in _tensors_in((arguments, options)) if not any(x is y for y in self._given)]
        for tensor in (*further, *left_in_arguments):
            if tensor is not hidden_of(arguments, options):
                self._note_maker(tensor, index)

    def note_reads(self, _: object, arguments: object, options: object) -> None:
        """Finds what passes between layers with no gradient, such as the keys that an indexer chose."""
        for tensor in _tensors_in((arguments, options)):
            if id(tensor) in self._makers and not isinstance(tensor, nn.Parameter):
                self._forbid(self._makers[id(tensor)], self.calls[-1])

    def note_needs(self, index: int, result: Tensor) -> None:
        """Notes what the stage that ends with that layer must have, to compute `result`."""
        reached, _ = leaves(result)
        if not self._embedding.isdisjoint(reached):
            self.flow.reads_embedding.add(index)
        for key in reached.keys() - self._own[index]:
            if key in self._makers:
                self._forbid(self._makers[key], index)

    def _note_maker(self, tensor: Tensor, index: int) -> None:
        self._alive.append(tensor)  # No other tensor may get its `id`.
        self._makers.setdefault(id(tensor), index)

    def _forbid(self, maker: int, user: int) -> None:
        self.flow.cuts -= set(range(maker + 1, user + 1))


def trace(skeleton: Any, plan: Plan, call: Callable[..., object]) -> Flow:
    """The flow of a copy of the model with no values, which serves for nothing else. `call` runs a model."""
    layers = skeleton.get_submodule(plan.layers)
    skeleton.eval().requires_grad_()
    skeleton.config._experts_implementation = "batched_mm"  # It takes fake tensors of any dtype.
    with fakes.faking(), fakes.without_error_logs(), torch.enable_grad():
        fakes.fake_model(skeleton, {})
        watcher = _Watcher(layers, skeleton.get_submodule(plan.embedding))
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(functools.partial(watcher.enter, index), with_kwargs=True)
            layer.register_forward_hook(functools.partial(watcher.leave, index), with_kwargs=True)
        head = skeleton.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, inputs: watcher.note_needs(len(layers) - 1, inputs[0]))
        try:
            with Observing(watcher.note_reads), routers.taking_logits(skeleton):
                call(skeleton, input_ids=torch.zeros(1, trials.TOKENS, dtype=torch.int64, device="cpu"))
        except Unsplittable:
            raise
        except Exception:  # Each model fails in its own way.
            raise Unsplittable("it needs values to show what passes between its layers") from None
    if watcher.calls != list(range(len(layers))):
        raise Unsplittable("its layers do not each run once, in order")
    return watcher.flow
