"""Splitting linear layers by their outputs or by their inputs.

A region is a module, such as attention or a feed-forward, whose first layers are split by output and whose last is
split by input. It gathers its tokens as it starts, and its last layer's partial sums are reduce-scattered. Between
regions a rank has only its slice of the tokens. A layer may also be split alone, and then takes and gives that slice.

In a forward that is not sliced, every layer takes and gives whole tensors, so the model's code sees what it would on
one rank. A trial can then show whether that code bears being split.
"""

import contextlib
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

TOKEN_DIM = -2
"""The dimension of an activation that counts its tokens."""


def can_split(layer: nn.Linear, side: Side, groups: Groups) -> bool:
    return parameters.keeps_blocks(layer, "weight", _placement(layer, side, groups))


def split_region(
    module: nn.Module, first: Sequence[nn.Linear], last: nn.Linear, groups: Groups, vectors: Sequence[str] = ()
) -> None:
    """`vectors` names the module's own parameters that have an entry for each head. It sees its share of those."""
    for layer in first:
        split_outputs(layer, groups)
    _split_inputs(last, groups)
    region = _Region(groups, first, last, vectors)
    region.hook_start(module)
    last.register_forward_hook(torch.compiler.disable(region.sum_outputs))


def split_alone(layer: nn.Linear, side: Side, groups: Groups) -> None:
    if side == "outputs":
        split_outputs(layer, groups)
        join_outputs(layer, groups)
        return
    _split_inputs(layer, groups)
    layer.register_forward_pre_hook(torch.compiler.disable(partial(_take_own_inputs, groups)))
    layer.register_forward_hook(torch.compiler.disable(_Region(groups).sum_outputs))


def join_outputs(layer: nn.Linear, groups: Groups) -> list[RemovableHandle]:
    """Makes a layer that is split by output give all the outputs, for the tokens that it is given."""
    join = torch.compiler.disable(partial(_join_outputs, groups))
    return [*_Region(groups).hook_start(layer), layer.register_forward_hook(join)]


def _placement(layer: nn.Module, side: Side, groups: Groups) -> Placement:
    return parameters.placement_of(layer, "weight", 0 if side == "outputs" else 1, "tensor", groups.tensor)


def split_outputs(layer: nn.Linear, groups: Groups, placement: Placement | None = None) -> None:
    """An adapter's A stays whole."""
    if placement is None:
        placement = _placement(layer, "outputs", groups)
    parameters.split(layer, "weight", placement)
    layer.out_features = len(placement.entries)
    if layer.bias is not None:
        parameters.split(layer, "bias", parameters.placement_of(layer, "bias", 0, "tensor", groups.tensor))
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


def _take_own_inputs(groups: Groups, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    (x,) = args
    if not groups.is_sliced:
        return (exchanges.own_part(groups.tensor, -1, x),)
    return (exchanges.trade(groups.tensor, x.to(compute_dtype(x)), scattered=-1, gathered=TOKEN_DIM),)


def _join_outputs(groups: Groups, layer: nn.Module, _: object, own: Tensor) -> Tensor:
    placement = placements.own(layer)["weight"]
    if own.size(-1) < placement.widest:  # The last part of a vocabulary.
        own = F.pad(own, (0, placement.widest - own.size(-1)))
    if groups.is_sliced:
        outputs = exchanges.trade(groups.tensor, own, scattered=TOKEN_DIM, gathered=-1)
    else:
        outputs = exchanges.linear(own, partial(exchanges.joined, groups.tensor, -1), no_backward)
    return outputs[..., : placement.shape[0]].contiguous()


class _Region:
    """The hooks of one region."""

    def __init__(
        self,
        groups: Groups,
        first: Sequence[nn.Linear] = (),
        last: nn.Linear | None = None,
        vectors: Sequence[str] = (),
    ) -> None:
        self._groups = groups
        self._first = first
        self._last = last
        self._vectors = vectors
        self._input: Regathering | None = None
        """That of the running call, if backward is to gather it again."""
        self._undo = contextlib.ExitStack()
        """What ends with the running call."""

    def hook_start(self, module: nn.Module) -> list[RemovableHandle]:
        return [
            module.register_forward_pre_hook(torch.compiler.disable(self._start), with_kwargs=True),
            module.register_forward_hook(torch.compiler.disable(self._end), always_call=True),
        ]

    def _start(self, module: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not self._groups.is_sliced:
            self._run_layers_alone()
            return None
        group = self._groups.tensor
        for vector in self._vectors:
            vars(module)[vector] = exchanges.own_part(group, 0, own_parameters(module)[vector])
            self._undo.callback(vars(module).pop, vector)
        name = None if args else next(name for name, value in options.items() if isinstance(value, Tensor))
        own = args[0] if name is None else options[name]
        own = own.to(compute_dtype(own))
        whole = exchanges.gather(group, own, TOKEN_DIM)
        self._input = Regathering.begin(group, own, whole, TOKEN_DIM)
        if self._input is not None:
            self._undo.callback(self._input.end)
        return ((whole, *args[1:]), options) if name is None else (args, options | {name: whole})

    def _run_layers_alone(self) -> None:
        """These hooks are only for one call, since layers with hooks cannot be fused."""
        for layer in self._first:
            self._undo.enter_context(layer.register_forward_hook(partial(_join_outputs, self._groups)))
        if self._last is not None:
            self._undo.enter_context(self._last.register_forward_pre_hook(partial(_take_own_inputs, self._groups)))

    def _end(self, *_: object) -> None:
        self._undo.close()
        self._input = None

    def sum_outputs(self, layer: nn.Module, _: object, partial_sums: Tensor) -> Tensor:
        group = self._groups.tensor
        prefetch = None if self._input is None else self._input.prefetcher()

        def backward(grad: Tensor) -> Tensor:
            whole = exchanges.joined(group, TOKEN_DIM, grad)
            if prefetch is not None:
                prefetch()  # The region's input then travels during all its backward but the first layers'.
            return whole

        if self._groups.is_sliced:
            sums = exchanges.linear(partial_sums, partial(exchanges.summed_part, group, TOKEN_DIM), backward)
        else:
            sums = exchanges.linear(partial_sums, partial(exchanges.summed, group), no_backward)
        bias = own_parameters(layer).get("bias")
        return sums if bias is None else sums + bias.to(sums.dtype)
