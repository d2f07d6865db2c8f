"""Making sure that the ranks hold the same job."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError


def model_facts(model: nn.Module) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        description = f"{tuple(tensor.shape)} {tensor.dtype}"
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            description += " frozen"
        facts[f"the model's {name}"] = description
    facts["the order of the model's tensors"] = [name for name, _ in model.named_parameters()]
    facts["the modules in eval mode"] = [name for name, module in model.named_modules() if not module.training]
    return facts


def require_same(world: World, facts: Mapping[str, Any]) -> None:
    """Raises on every rank if any rank's facts differ from rank 0's."""
    first = world.broadcast_object(facts)
    for difference in world.gather(_first_difference(first, facts, world.rank)):
        if difference is not None:
            raise InputError(f"The ranks differ: {difference}. Give every rank the same config, code and data.")


def _first_difference(first: Mapping[str, Any], own: Mapping[str, Any], rank: int) -> str | None:
    for key in {**first, **own}:
        if str(first.get(key)) != str(own.get(key)):  # As text, so that NaN equals NaN.
            return f"{key} is {first.get(key, 'missing')} on rank 0 and {own.get(key, 'missing')} on rank {rank}"
    return None


@torch.no_grad()
def broadcast_tensors(group: Group, tensors: Iterable[Tensor]) -> None:
    """Overwrites tensors of any dtype and strides with those of the group's first rank. Sparse ones stay."""
    if group.size == 1:
        return
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.numel() == 0:
            continue
        # Along a dimension with stride 0, as after `expand`, only the first entry is taken.
        unexpanded = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        own = tensor.detach()[unexpanded]
        dense = own.contiguous()
        # As bytes, since neither back end takes every dtype.
        as_bytes = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        group.broadcast(as_bytes).wait()
        if not own.is_contiguous():
            own.copy_(dense)
