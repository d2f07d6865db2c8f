"""LoRA (Hu et al., 2021): freezing a model, and giving its linear layers low-rank adapters.

A layer keeps its place and its parameters' names. It gains `lora_A` and `lora_B`, which are named as `peft` saves them.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Uniform

from gacc.launcher.config import schema
from gacc.launcher.errors import InputError
from gacc.launcher.model import aliases, blocks, dropout, meta, token_rows
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.model.first_weights import FirstWeights, Start
from gacc.launcher.model.parameters import without_numbers
from gacc.launcher.task import has_method
from gacc.ops import fused
from gacc.ops.layout import matches

DOWN, UP = "lora_A.weight", "lora_B.weight"


class Adapted(nn.Module):
    """Mixed into the class of a layer that has an adapter."""

    lora_A: nn.Linear
    lora_B: nn.Linear
    lora_dropout: nn.Dropout
    lora_scale: float
    lora_uses: set[str]
    """How the model has used the layer so far: `called` it, `read` its weight, or `differentiated` what it read."""

    @property
    def weight(self) -> Tensor:
        """The merged weight, so that code which reads it and never calls the layer does not skip the adapter."""
        frozen: Any = self._parameters["weight"]
        _note(self, "read")
        weight = merged(frozen, self.lora_A.weight, self.lora_B.weight, self.lora_scale, is_transposed(self))
        aliases.track_stand_in(frozen, weight)
        if not torch.compiler.is_compiling() and weight.requires_grad:
            weight.register_hook(lambda _: self.lora_uses.add("differentiated"))
        return weight


def _note(layer: Adapted, use: str) -> None:
    if not torch.compiler.is_compiling():
        layer.lora_uses.add(use)


def _forward(self: Any, input: Tensor) -> Tensor:
    _note(self, "called")
    weight = self._parameters["weight"].t() if is_transposed(self) else self._parameters["weight"]
    mask = dropout.mask(input, self.lora_dropout) if input.dim() > 1 else None
    if mask is not None or not (self.training and self.lora_dropout.p):
        return fused.adapted_linear(input, weight, self.bias, self.lora_A, self.lora_B, self.lora_scale, mask)
    change: Tensor = self.lora_B(self.lora_A(self.lora_dropout(input)) * self.lora_scale)
    return nn.functional.linear(input, weight, self.bias) + change


@functools.cache
def _adapted_class(kind: type[nn.Module]) -> type[Adapted]:
    """A subclass of Linear with a `forward` of its own keeps that, and so computes with the merged weight."""
    return type(kind.__name__, (Adapted, kind), {"forward": _forward} if _is_plain(kind) else {})


def _is_plain(kind: type[nn.Module]) -> bool:
    return kind.forward is nn.Linear.forward or not issubclass(kind, nn.Linear)


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    return weight + (down.t() @ (scale * up.t()) if transposed else (scale * up) @ down)


def is_transposed(layer: nn.Module) -> bool:
    """Whether a layer is the `Conv1D` of GPT-2 in `transformers`: a linear layer, stored as [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def alpha(settings: schema.Lora) -> float:
    return settings.alpha or 2.0 * (settings.rank or 0)


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Adapted)}


def has_own_forward(layer: Adapted) -> bool:
    return type(layer).forward is not _forward


def unadapted_class(layer: Adapted) -> type[nn.Module]:
    return type(layer).__bases__[1]


def read_directly(model: nn.Module) -> list[str]:
    """The adapted layers whose `weight` the model has computed with. A look at its dtype is no such use."""
    uses = {name: layer.lora_uses for name, layer in adapted_layers(model).items() if not has_own_forward(layer)}
    return [name for name, own in uses.items() if own == {"read"} or "differentiated" in own]


def work(settings: schema.Lora) -> float:
    """The share of a whole model's FLOPs that remain. A frozen matrix takes two products in place of three."""
    return 1.0 if settings.rank is None else 2 / 3


def is_adapter(name: str) -> bool:
    """Whether LoRA added a parameter to the model."""
    return name in (DOWN, UP) or name.endswith((f".{DOWN}", f".{UP}")) or token_rows.is_rows(name)


def start(name: str, shape: tuple[int, ...]) -> Start:
    """A is drawn as `nn.Linear` draws, and B and token rows are zero, so that the first loss is the base model's."""
    return Uniform(-(shape[1] ** -0.5), shape[1] ** -0.5, validate_args=False) if name.endswith(DOWN) else 0.0


def adapt(task: Any, model: nn.Module, settings: schema.Lora, seed: int, rows: TokenRows | None = None) -> None:
    """Freezes the model and adds the adapters, if LoRA is on. Those of meta layers are on the meta device too.

    A table of `rows` gets them in place of training whole as `untrained`, unless the user has it adapted or trained.
    """
    if settings.rank is None:
        return
    named = dict(model.named_parameters(remove_duplicate=False))
    if own := next(filter(is_adapter, named), None):
        raise InputError(f"lora.rank is set, and the task's model already has the adapter {own}. Use one of the two.")
    whole = {id(named[name]) for name in _matching("lora.also_train", settings.also_train, list(named), "parameter")}
    targets = _targets(task, model, settings.targets)
    taken = whole | {id(layer.weight) for layer in targets}
    lr_scales = rows.lr_scales if rows else {}
    tables = {
        name: token_rows.holders(model, p) for name, p in named.items() if name in lr_scales and id(p) not in taken
    }
    with_rows = {id(p) for holders in tables.values() for layer in holders for p in layer.parameters()}
    whole |= {id(named[name]) for name in (task.untrained(model) if has_method(task, "untrained") else ())} - with_rows
    layers = [layer for layer in targets if id(layer.weight) not in whole]
    if not layers:
        raise InputError("LoRA has no layer left to adapt. Name linear layers in lora.targets, not in lora.also_train.")
    if settings.dropout and (odd := [type(layer).__name__ for layer in layers if not _is_plain(type(layer))]):
        raise InputError(f"lora.dropout cannot act on a {odd[0]}, which has a `forward` of its own. Set it to 0.")
    for parameter in named.values():
        parameter.requires_grad_(id(parameter) in whole)
    built = {layer for layer in layers if not layer.weight.is_meta}
    for layer in layers:
        _add_adapter(layer, settings.rank, alpha(settings) / settings.rank, settings.dropout)
    source = FirstWeights(start, model, seed % 2**32)
    for name, layer in model.named_modules():
        if layer in built:
            meta.materialise(layer, source, name)
    for name, holders in tables.items():
        assert rows is not None
        token_rows.add(holders, rows.ids, lr_scales[name])


def _matching(key: str, patterns: Iterable[str], names: Sequence[str], kind: str) -> list[str]:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            unlike = without_numbers(names)
            examples = ", ".join(unlike[:16]) + ", ..." * (len(unlike) > 16)
            raise InputError(f"{key}: {pattern!r} matches no {kind}. The model has {examples or 'none'}.")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]


def _targets(task: Any, model: nn.Module, patterns: Collection[str] | None) -> list[Any]:
    linear = {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or is_transposed(module)) and module._parameters.get("weight") is not None
    }
    if patterns is not None:
        return [linear[name] for name in _matching("lora.targets", patterns, list(linear), "linear layer")]
    inside = {module for block in blocks.find(task, model) or [model] for module in block.modules()}
    found = [module for module in linear.values() if module in inside]
    # Subclasses with a `forward` of their own, such as routers, and parts that the task froze, such as a teacher, stay.
    found = [module for module in found if _is_plain(type(module))] or found
    return [module for module in found if module.weight.requires_grad] or found


def _add_adapter(layer: Any, rank: int, scale: float, rate: float) -> None:
    outputs, inputs = layer.weight.shape[::-1] if is_transposed(layer) else layer.weight.shape
    layer.lora_A = nn.Linear(inputs, rank, bias=False, device="meta", dtype=layer.weight.dtype)
    layer.lora_B = nn.Linear(rank, outputs, bias=False, device="meta", dtype=layer.weight.dtype)
    layer.lora_dropout, layer.lora_scale, layer.lora_uses = nn.Dropout(rate), scale, set()
    layer.__class__ = _adapted_class(layer.__class__)
