"""QLoRA (Dettmers et al., 2023): modules that hold frozen matrices in NF4.

A parameter such as `weight` gives way to two frozen ones, `weight_codes` and `weight_scales`, which the engine moves
and shards like any other. The module keeps its place and its `weight`, which is now dequantised as it is read.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gacc.launcher.model import aliases, linear_layers, placements
from gacc.ops import fused, nf4, nf4_reads
from gacc.ops.torch_private import in_func_transform, own_parameters

CODES = "_codes"
SCALES = "_scales"
_FORMS = "quantised_forms"
"""The attribute in which a module has the `Form` of each of its quantised weights, by name."""
_EXPERTS = re.compile("expert", re.IGNORECASE)


class Form(NamedTuple):
    """What a quantised weight was, and is when it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_transposed: bool = False
    """Whether the codes hold its transpose. `transformers` gives `bitsandbytes` that of a `Conv1D`'s weight."""


def transposed(model: nn.Module) -> set[str]:
    """The weights that are quantised as their transposes, if they are quantised."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{path}.weight".lstrip(".") for path, layer in layers if linear_layers.is_transposed(layer)}


def round_(weight: Tensor, is_transposed: bool) -> Tensor:
    """Gives a float weight, in place, the values that it has once quantised."""
    if is_transposed:
        return weight.copy_(nf4.round_(weight.t().contiguous()).t())
    return nf4.round_(weight)


def forms(model: nn.Module) -> dict[str, Form]:
    """The quantised weights, under each name that they had in `state_dict()`."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, form in vars(module).get(_FORMS, {}).items():
            if own_parameters(module)[name + CODES] is not None:  # Else another pipeline stage has it.
                found[f"{path}.{name}".lstrip(".")] = form
    return found


def whole_forms(model: nn.Module) -> dict[str, Form]:
    """`forms`, with the shapes that split weights had."""
    placed = placements.of(model)
    return {name: f._replace(shape=placed[name].shape) if name in placed else f for name, f in forms(model).items()}


def reshape(module: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    """Says that a weight's codes and scales now hold a tensor of that shape."""
    own = vars(module)[_FORMS]
    own[name] = own[name]._replace(shape=shape)


def part_names(names: Iterable[str]) -> set[str]:
    """The names of the codes and the scales of those weights."""
    return {name + suffix for name in names for suffix in (CODES, SCALES)}


def weight_of(module: nn.Module, name: str = "weight") -> nf4.Weight | None:
    """One of a module's weights, if it is quantised."""
    form = getattr(module, _FORMS, {}).get(name)
    if form is None:
        return None
    parameters = own_parameters(module)
    shape = form.shape[::-1] if form.is_transposed else form.shape
    return nf4.Weight(parameters[name + CODES], parameters[name + SCALES], shape, form.dtype, form.is_transposed)


def convert(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Quantises the parameters that `dtypes` names, which are then read in those dtypes. A meta one stays meta."""
    linear = {module for module in model.modules() if linear_layers.is_linear(module)}
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in own_parameters(module).items():
            places.setdefault(id(parameter), []).append((module, name))

    transposes = transposed(model)
    named = dict(model.named_parameters())
    for full_name, dtype in dtypes.items():
        parameter = named.pop(full_name)  # Its memory is free before the next is quantised.
        form = Form(tuple(parameter.shape), dtype, full_name in transposes)
        values = parameter.data.t() if form.is_transposed else parameter.data
        codes, scales = (nn.Parameter(part, requires_grad=False) for part in nf4.quantise(values.flatten()))
        for module, name in places[id(parameter)]:
            _replace_parameter(module, name, codes, scales)
            vars(module).setdefault(_FORMS, {})[name] = form

    readers = _readers_of_others(model, linear)
    for module in model.modules():
        names = tuple(vars(module).get(_FORMS, ()))
        kind: type = type(module)
        if names and isinstance(getattr(kind, names[0], None), property):
            continue  # The `weight` of a layer with an adapter dequantises already.
        if names or module in readers:
            module.__class__ = _quantised_class(kind, names, module in linear and linear_layers.is_plain(kind))


def keep_no_weight(module: nn.Module) -> None:
    """Has backward dequantise again whatever a module's `forward` reads."""
    kind: type = type(module)
    module.__class__ = _quantised_class(kind, (), False)


def _readers_of_others(model: nn.Module, linear: Collection[nn.Module]) -> set[nn.Module]:
    """The modules that compute with the quantised weights of a module inside them.

    They lie around one with no `forward`, such as a `ParameterList`, or are experts, as in DBRX.
    """
    readers = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if _FORMS not in vars(module) or module in linear:
            continue
        parent = path.rpartition(".")[0]
        if _EXPERTS.search(parent.rpartition(".")[2]) and _has_forward(model.get_submodule(parent)):
            path = parent
        while path and not _has_forward(model.get_submodule(path)):
            path = path.rpartition(".")[0]
        readers.add(model.get_submodule(path))
    return readers


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _replace_parameter(module: nn.Module, name: str, codes: nn.Parameter, scales: nn.Parameter) -> None:
    """Puts the two in the parameter's place, since the order of a `state_dict()` becomes that of an export."""
    table = own_parameters(module)
    before = dict(table)
    table.clear()
    for other, parameter in before.items():
        if other == name:
            table[name + CODES] = codes
            table[name + SCALES] = scales
        else:
            table[other] = parameter


@functools.cache
def _quantised_class(kind: type[nn.Module], names: tuple[str, ...], is_plain_linear: bool) -> type[nn.Module]:
    members: dict[str, Any] = {name: _reader(name) for name in names}
    members["forward"] = _linear_forward if is_plain_linear else _keeping_no_weight(kind.forward)
    return type(kind.__name__, (kind,), members)


def _reader(name: str) -> property:
    def read(module: nn.Module) -> Tensor:
        weight = weight_of(module, name)
        assert weight is not None
        values = fused.dequantised(weight)
        aliases.track_stand_in(weight.codes, values)
        return values

    return property(read)


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    weight = weight_of(self)
    assert weight is not None
    if linear_layers.is_transposed(self):
        weight = weight.t()
    return fused.frozen_linear(input, weight, self.bias)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether a layer is a quantised one that computes only the product and the bias."""
    return type(layer).forward is _linear_forward


def _keeping_no_weight(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A module's own `forward`, after which autograd holds none of the weights that it has read."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if in_func_transform():  # It takes no hooks on saved tensors.
            return forward(*args, **kwargs)
        with nf4_reads.keeping_none():
            return forward(*args, **kwargs)

    uncompiled: Callable[..., Any] = torch.compiler.disable(run)  # A compiled graph would keep the weights.
    return uncompiled
