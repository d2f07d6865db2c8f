"""Keeping packed sequences apart in a `transformers` model, through its interface for attention functions."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.recipes.backbones.attention import Packing, Visibility, attend
from gacc.recipes.backbones.hf import trials

NAME = "gacc_packed"
_UNMASKED = "gacc_unmasked"
_LAYERS = {"full_attention", "sliding_attention", "attention", "global"}
_UNSUPPORTED_OPTIONS = {
    "position_bias": "a bias",
    "alibi_slopes": "a bias",
}


class Unpackable(Exception):
    """Why a model cannot keep packed sequences apart."""


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes tensors [batch, heads, length, head_dim]. `transformers` makes no mask for a function that it lacks."""
    for option, meaning in _UNSUPPORTED_OPTIONS.items():
        if options.get(option) is not None:
            raise Unpackable(f"its attention has {meaning}")
    if attention_mask is not None or query.size(2) != key.size(2):
        raise Unpackable("its attention has a mask of its own")
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    window = options.get("sliding_window")
    if "windows" in options:  # `verify` asks which windows the layers pass.
        options["windows"].append(window)
    visible = Visibility.of(query, options.get("packing"), window)
    rate = options.get("dropout") or 0.0
    cap = options.get("softcap")
    mixed = attend(query, key, value, visible, rate, options.get("scaling"), cap=cap, sinks=options.get("s_aux"))
    return mixed.contiguous(), None


def inputs(batch: Batch) -> dict[str, Any]:
    """The arguments of a language model's forward."""
    packing = Packing.of(batch)
    if packing is None:
        return {"input_ids": batch["tokens"]}
    return {"input_ids": batch["tokens"], "position_ids": packing.positions, "packing": packing}


def enable(model: Any) -> str:
    """Gives the model the attention that knows packed sequences. Returns the name of the one that it had."""
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    for kind in layers:
        if kind not in _LAYERS:
            raise Unpackable(f"it has {kind} layers")
    if getattr(model, "_is_stateful", False):
        raise Unpackable("it carries a state from token to token")
    if not model.is_backend_compatible():
        raise Unpackable("its attention cannot be replaced")
    importlib.import_module("transformers").AttentionInterface.register(NAME, _attention)
    before = str(model.config._attn_implementation)
    model.config._attn_implementation = NAME
    return before


def disable(model: Any, before: str) -> None:
    model.config._attn_implementation = before


@contextlib.contextmanager
def without_causal_mask(model: Any) -> Iterator[None]:
    """Makes a forward on fake tensors leave the causal mask to torch's attention, as one on real tensors does.

    With no values, `transformers` cannot see that a row is one sequence, and makes a mask of the length squared. It
    makes none for an attention function under a name that it does not know. A window needs its mask in any case.
    """
    config = model.config.get_text_config()
    is_full = set(getattr(config, "layer_types", None) or ()) <= {"full_attention"} and not _has_sliding_layers(config)
    if model.config._attn_implementation != "sdpa" or not (is_full and model.is_backend_compatible()):
        yield
        return
    interface = importlib.import_module("transformers").AttentionInterface
    interface.register(_UNMASKED, interface()["sdpa"])
    model.config._attn_implementation = _UNMASKED
    try:
        yield
    finally:
        disable(model, "sdpa")


def verify(model: Any, logits: trials.Logits, rows: Tensor, before: str, dtype: torch.dtype) -> None:
    """Raises unless two rows of ids give, packed, what the model's own attention gives for each alone."""
    length = rows.size(1)
    positions = torch.arange(length, device=rows.device).repeat(1, 2)
    bounds = torch.arange(3, device=rows.device) * length
    packing: Any = {"lengths": [length] * 2, "position_ids": positions, "cu_seqlens": bounds.int()}

    def packed_after(first: Tensor) -> Tensor:
        """The logits of `first` and of the second row, packed in that order."""
        tokens = torch.cat([first, rows[1]])[None]
        return logits({"tokens": tokens, **packing}).float().view_as(alone)

    disable(model, before)
    alone = logits({"tokens": rows}).float()
    enable(model)
    packed = packed_after(rows[0])
    other = packed_after(rows[1])
    # The second row follows other tokens in `other`, which only experts' rounding may notice.
    tolerance = max(1e-5, trials.rounding(model, dtype))
    if (packed[1] - other[1]).norm() > tolerance * (packed[0] - other[0]).norm():
        raise Unpackable("a packed sequence would see the one before it")
    if trials.differ(packed, alone, dtype):
        raise Unpackable("it gives other logits when packed")
    if _has_sliding_layers(model.config.get_text_config()):
        windows: list[int | None] = []  # A trial is too short to show a window.
        model(input_ids=rows, windows=windows, use_cache=False)
        if not any(windows):
            raise Unpackable("its sliding window is only in its mask")


def _has_sliding_layers(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in layer_types
