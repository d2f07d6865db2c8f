"""Splitting linear layers by their outputs or by their inputs.

A region is a module, such as attention or a feed-forward, whose first layers are split by output and whose last is
split by input. It gathers its tokens as it starts, and its last layer's partial sums are reduce-scattered. Between
regions a rank has only its slice of the tokens. A layer may also be split alone, and then takes and gives that slice.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gacc.launcher.errors import InputError
from gacc.launcher.model import placements
from gacc.launcher.model.lora import Adapted
from gacc.launcher.parallel import exchanges, parameters
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.parallel.tensor.regathering import Regathering
from gacc.ops.direct import compute_dtype
from gacc.ops.placement import Placement
from gacc.ops.torch_private import own_parameters

Side = Literal["outputs", "inputs"]

TOKENS = -2
"""The dimension of an activation that counts its tokens."""


def can_split(layer: nn.Linear, side: Side, groups: Groups) -> bool:
    return parameters.keeps_blocks(layer, "weight", _placement(layer, side, groups))


def split_region(module: nn.Module, first: Sequence[nn.Linear], last: nn.Linear, groups: Groups) -> None:
    for layer in first:
        split_outputs(layer, groups)
    _split_inputs(last, groups)
    region = _Region(groups)
    region.hook_start(module)
    last.register_forward_hook(torch.compiler.disable(region.sum_outputs))


def split_alone(layer: nn.Linear, side: Side, groups: Groups) -> None:
    if side == "outputs":
        split_outputs(layer, groups)
        join_outputs(layer, groups)
        return
    _split_inputs(layer, groups)
    region = _Region(groups)
    layer.register_forward_pre_hook(torch.compiler.disable(region.take_own_inputs))
    layer.register_forward_hook(torch.compiler.disable(region.sum_outputs))


def join_outputs(layer: nn.Linear, groups: Groups) -> list[RemovableHandle]:
    """Makes a layer that is split by output give all the outputs, for the tokens that it is given."""
    region = _Region(groups)
    join = partial(region.join_outputs, placements.own(layer)["weight"])
    return [*region.hook_start(layer), layer.register_forward_hook(torch.compiler.disable(join))]


def _placement(layer: nn.Module, side: Side, groups: Groups) -> Placement:
    return parameters.placement_of(layer, "weight", 0 if side == "outputs" else 1, "tensor", groups.tensor)


def split_vector(module: nn.Module, name: str, groups: Groups) -> None:
    """Cuts a parameter that has an entry for each output or each head."""
    parameters.split(module, name, parameters.placement_of(module, name, 0, "tensor", groups.tensor))


def split_outputs(layer: nn.Linear, groups: Groups, placement: Placement | None = None) -> None:
    """An adapter's A stays whole."""
    if placement is None:
        placement = _placement(layer, "outputs", groups)
    parameters.split(layer, "weight", placement)
    layer.out_features = len(placement.entries)
    if layer.bias is not None:
        split_vector(layer, "bias", groups)
    if isinstance(layer, Adapted):
        split_outputs(layer.lora_B, groups)


def _split_inputs(layer: nn.Linear, groups: Groups) -> None:
    """An adapter's B stays whole. So does the bias, which the layer no longer adds: it is added to the ranks' sum."""
    placement = _placement(layer, "inputs", groups)
    parameters.split(layer, "weight", placement)
    layer.in_features = len(placement.entries)
    vars(layer)["bias"] = None  # It hides the parameter, which keeps its name.
    if isinstance(layer, Adapted):
        _split_inputs(layer.lora_A, groups)
        vars(layer.lora_dropout)["first_column"] = placement.entries.start


def no_backward(_: Tensor) -> Tensor:
    raise InputError(
        "Under parallel.tensor, a call of the model itself has no backward. Take gradients through the task's `loss`."
    )


class _Region:
    """The hooks of one region. In a forward that is not sliced, every rank has all the tokens throughout."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._input: Regathering | None = None
        """That of the running call, if backward is to gather it again."""

    def hook_start(self, module: nn.Module) -> list[RemovableHandle]:
        return [
            module.register_forward_pre_hook(torch.compiler.disable(self._gather), with_kwargs=True),
            module.register_forward_hook(torch.compiler.disable(self._end), always_call=True),
        ]

    def _gather(self, _: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not self._groups.is_sliced:
            return None
        name = None if args else next(name for name, value in options.items() if isinstance(value, Tensor))
        own = args[0] if name is None else options[name]
        own = own.to(compute_dtype(own))
        whole = exchanges.gather(self._groups.tensor, own, TOKENS)
        self._input = Regathering.begin(self._groups.tensor, own, whole, TOKENS)
        return ((whole, *args[1:]), options) if name is None else (args, options | {name: whole})

    def _end(self, *_: object) -> None:
        if self._input is not None:
            self._input.end()
        self._input = None

    def take_own_inputs(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        (x,) = args
        group = self._groups.tensor
        if not self._groups.is_sliced:
            return (exchanges.own_part(group, -1, x),)
        return (exchanges.trade(group, x.to(compute_dtype(x)), scattered=-1, gathered=TOKENS),)

    def sum_outputs(self, layer: nn.Module, _: object, partial_sums: Tensor) -> Tensor:
        group = self._groups.tensor
        if self._groups.is_sliced:
            prefetch = None if self._input is None else self._input.prefetcher()

            def backward(grad: Tensor) -> Tensor:
                whole = exchanges.joined(group, TOKENS, grad)
                if prefetch is not None:
                    prefetch()  # The region's input then travels during all its backward but the first layers'.
                return whole

            sums = exchanges.linear(partial_sums, partial(exchanges.summed_part, group, TOKENS), backward)
        else:
            sums = exchanges.linear(partial_sums, partial(exchanges.summed, group), no_backward)
        bias = own_parameters(layer).get("bias")
        return sums if bias is None else sums + bias.to(sums.dtype)

    def join_outputs(self, placement: Placement, _: nn.Module, args: object, own: Tensor) -> Tensor:
        group = self._groups.tensor
        own = F.pad(own, (0, placement.widest - own.size(-1)))  # The last part of a vocabulary may be shorter.
        if self._groups.is_sliced:
            outputs = exchanges.trade(group, own, scattered=TOKENS, gathered=-1)
        else:
            outputs = exchanges.linear(own, partial(exchanges.joined, group, -1), no_backward)
        return outputs[..., : placement.shape[0]].contiguous()
