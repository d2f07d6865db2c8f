"""Leaving a module with only this rank's part of a parameter."""

import math
from dataclasses import replace

import torch
from torch import nn

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.model import placements, quantised
from gacc.launcher.model.meta import replace_data
from gacc.ops import nf4
from gacc.ops.placement import Placement, SplitAxis
from gacc.ops.torch_private import own_parameters


def placement_of(module: nn.Module, name: str, dim: int, axis: SplitAxis, group: Group) -> Placement:
    """The part that `split` would leave."""
    weight = quantised.weight_of(module, name)
    shape = own_parameters(module)[name].shape if weight is None else weight.shape
    return Placement(axis, tuple(shape), dim, group.size, group.rank)


def keeps_blocks(module: nn.Module, name: str, placement: Placement) -> bool:
    """False for a quantised weight whose blocks the parts would cut through. Other blocks would give other values."""
    if quantised.weight_of(module, name) is None:
        return True
    return placement.widest * math.prod(placement.shape[placement.dim + 1 :]) % nf4.BLOCK == 0


def split(module: nn.Module, name: str, placement: Placement) -> None:
    """Cuts a parameter, or a quantised weight's codes and scales. A tied parameter may have been cut already."""
    placements.note(module, name, placement)
    if quantised.weight_of(module, name) is None:
        _cut(own_parameters(module)[name], placement)
        return
    quantised.reshape(module, name, placement.local_shape)
    for part in sorted(quantised.part_names([name])):
        blocks = own_parameters(module)[part]
        of_blocks = replace(placement, shape=tuple(blocks.shape), dim=0, groups=placement.run_count)
        placements.note(module, part, of_blocks)
        _cut(blocks, of_blocks)


def _cut(parameter: nn.Parameter, placement: Placement) -> None:
    if parameter.shape != placement.shape:
        return
    if parameter.is_meta:
        replace_data(parameter, torch.empty(placement.local_shape, dtype=parameter.dtype, device="meta"))
    else:
        replace_data(parameter, placement.part_of(parameter.data))
