"""How far back each attention layer of a `transformers` model sees.

Some layers name their window when they call the attention function. Others have it only in their mask, as chunks
always are. Packed attention takes no mask, so it reads those from the config, and `verify` compares the two.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Reach(NamedTuple):
    """With neither number, a query sees all the earlier keys of its sequence."""

    window: int | None = None
    chunk: int | None = None
    """The length of the chunks of a sequence, which do not see each other."""


def note(layer: Any) -> None:
    """Gives an attention layer the reach that its config declares, for `of` to read in compiled code too."""
    config = getattr(layer, "config", None)
    layer_types = getattr(config, "layer_types", None)
    index = getattr(layer, "layer_idx", None)
    if layer_types:
        kind = layer_types[index] if index in range(len(layer_types)) else None
    elif hasattr(inspect.getmodule(layer), "create_sliding_window_causal_mask"):
        kind = "sliding_attention"
    else:
        kind = None
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
    chunk = getattr(config, "attention_chunk_size", None) if kind == "chunked_attention" else None
    layer.declared_reach = Reach(window, chunk)


def of(layer: Any, options: Mapping[str, Any]) -> Reach:
    """The reach of a layer that has called the attention function with those options."""
    declared: Reach = getattr(layer, "declared_reach", Reach())
    return Reach(options.get("sliding_window", declared.window) or None, declared.chunk)


class Masks:
    """A mask function for `transformers`, which notes the reach of each mask that it makes."""

    def __init__(self) -> None:
        self._made: list[tuple[Tensor, Reach]] = []

    def __call__(self, **options: Any) -> Tensor:
        make = importlib.import_module("transformers").AttentionMaskInterface()["eager"]
        mask: Tensor = make(**options)
        if not options.get("use_vmap"):  # That is set where the model adds a rule of its own.
            reach = _described(options["config"], options.get("local_size"), options["mask_function"])
            self._made.append((mask, reach))
        return mask

    def reach(self, mask: Tensor | None) -> Reach | None:
        """None for a mask that the model has made or changed itself."""
        if mask is None:
            return Reach()
        return next((reach for made, reach in self._made if made is mask), None)


def _described(config: Any, size: int | None, sees: Callable[..., Tensor]) -> Reach:
    if size is None or size != getattr(config, "attention_chunk_size", None):
        return Reach(window=size)
    row, head, query, key = torch.tensor([0, 0, size, size - 1])
    return Reach(window=size) if sees(row, head, query, key) else Reach(chunk=size)
