"""Under LoRA, training a few tokens' rows of the frozen embedding and head.

Such a layer keeps its place and its `weight`. It gains `lora_rows`, which is added to those rows and starts at zero,
as an adapter does. Tied layers share it.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.model import aliases
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.ops import token_rows
from gacc.ops.torch_private import own_parameters

NAME = "lora_rows"


class WithRows(token_rows.Table):
    """Mixed into the class of an embedding or a head that has trained rows."""

    token_lr_scale: float

    @property
    def weight(self) -> Tensor:
        """The merged weight, so that code which reads it and never calls the layer does not skip the rows."""
        ids, rows = self.own_rows()
        weight = token_rows.merged(self.frozen_weight, rows, ids)
        aliases.track_stand_in(self.frozen_weight, weight)
        return weight


@functools.cache
def _class_with_rows(kind: type[nn.Module]) -> type[WithRows]:
    """A subclass keeps its own `forward`, such as one that scales. Its `super().forward` then has the rows."""
    layer = token_rows.Embedding if issubclass(kind, nn.Embedding) else token_rows.Head
    bases = (layer,) if kind in (nn.Embedding, nn.Linear) else (kind, layer)
    return type(kind.__name__, (WithRows, *bases), {})


def is_rows(name: str) -> bool:
    return name.rpartition(".")[2] == NAME


def layers(model: nn.Module) -> dict[str, WithRows]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, WithRows)}


def holders(model: nn.Module, table: Tensor) -> list[nn.Module]:
    """The layers whose weight is `table`."""
    return [layer for layer in model.modules() if own_parameters(layer).get("weight") is table]


def add(layers: Collection[Any], ids: list[int], lr_scale: float) -> None:
    """Gives rows to the layers that share one table. Those of a meta table are on the meta device too."""
    table = next(iter(layers)).weight
    rows = nn.Parameter(table.new_zeros(len(ids), table.shape[1]))
    tokens = max(len(table), max(ids) + 1)  # Under `gacc plan` the table has not grown to hold the added tokens.
    slots = torch.full((tokens,), len(ids), device="cpu")  # Each token's place in `rows`, or one past the last.
    slots[ids] = torch.arange(len(ids), device="cpu")
    for layer in layers:
        layer.lora_rows = rows
        layer.token_lr_scale = lr_scale
        layer.register_buffer("token_ids", torch.tensor(ids, device="cpu"), persistent=False)
        layer.register_buffer("token_slots", slots.clone(), persistent=False)
        layer.__class__ = _class_with_rows(layer.__class__)


def of(model: nn.Module) -> TokenRows | None:
    """The rows that train in a model. Call it before the model is split."""
    found = list(layers(model).values())
    if not found:
        return None
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    lr_scales = {names[id(layer.frozen_weight)]: layer.token_lr_scale for layer in found}
    return TokenRows(ids=found[0].token_ids.tolist(), lr_scales=lr_scales)
