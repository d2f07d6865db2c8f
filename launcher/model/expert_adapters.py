"""LoRA on stacked experts: each expert has an adapter of its own on each projection.

The adapters of `experts.down_proj` are `experts.down_proj_lora.lora_A.weight` and `.lora_B.weight`, stacked as the
experts are. A fused gate and up projection is one matrix, with one adapter, as in `peft`.
"""

import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import experts
from gacc.ops.layout import matches
from gacc.ops.torch_private import own_parameters

_HALVES = ("gate_proj", "up_proj")


class Stack(NamedTuple):
    """One projection of a module of experts."""

    module: Any
    name: str

    @property
    def weight(self) -> nn.Parameter:
        weight: nn.Parameter = own_parameters(self.module)[self.name]
        return weight


class _Factor(nn.Module):
    def __init__(self, *shape: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))


class Adapters(nn.Module):
    """The adapters of one `Stack`, on the meta device."""

    def __init__(self, stack: Stack, rank: int, scale: float, rate: float) -> None:
        super().__init__()
        self.is_transposed: bool = stack.module.is_transposed
        count, outputs, inputs = stack.weight.shape
        if self.is_transposed:
            inputs, outputs = outputs, inputs
        self.lora_A = _Factor(count, rank, inputs, dtype=stack.weight.dtype)
        self.lora_B = _Factor(count, outputs, rank, dtype=stack.weight.dtype)
        self.lora_dropout = nn.Dropout(rate)
        self.lora_scale = scale


def stacks(model: nn.Module) -> dict[str, Stack]:
    """The stacks of matrices that can have adapters, by name."""
    found = {}
    for path, module in experts.find(model).items():
        for name in experts.projections(module):
            if own_parameters(module).get(name) is not None:
                found[f"{path}.{name}".lstrip(".")] = Stack(module, name)
    return found


def halves(name: str) -> list[str]:
    """The usual names of the two projections that a stack fuses, if it does."""
    path = name.removesuffix(experts.GATE_UP)
    return [] if path == name else [path + half for half in _HALVES]


def matching(patterns: Collection[str], found: Mapping[str, Stack]) -> list[Stack]:
    """The stacks that `lora.targets` names. It names a fused one by its own name, or by those of both its halves."""
    return [stack for name, stack in found.items() if _is_named(name, patterns)]


def _is_named(name: str, patterns: Collection[str]) -> bool:
    named_halves: set[str] = set()
    for pattern in patterns:
        matched = [half for half in halves(name) if matches(half, pattern)]
        if not matched and matches(name, pattern):
            return True
        named_halves.update(matched)
    if len(named_halves) == 1:
        (named,) = named_halves
        raise InputError(
            f"lora.targets names {named}, which is only one half of the matrix {name}. The two halves share one "
            "adapter. Name both gate_proj and up_proj, or use a pattern that leaves the experts out."
        )
    return bool(named_halves)


def add(stack: Stack, rank: int, scale: float, rate: float) -> Adapters:
    adapters = Adapters(stack, rank, scale, rate)
    stack.module.add_module(stack.name + experts.ADAPTERS, adapters)
    # Any other way of running the experts would skip the adapters.
    vars(stack.module)["forward"] = types.MethodType(forward, stack.module)
    return adapters


def forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The method of experts that have adapters."""
    return experts.run(module, hidden_states, top_k_index, top_k_weights)


def adapted(model: nn.Module) -> dict[str, Adapters]:
    """The adapters, by the name of their stack."""
    modules = model.named_modules()
    return {name.removesuffix(experts.ADAPTERS): module for name, module in modules if isinstance(module, Adapters)}
