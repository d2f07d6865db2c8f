"""Continuing rows in a `transformers` model as its `generate` does: with its own cache and its own attention."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch
from gacc.ops.direct import compute_dtype
from gacc.recipes.backbones.cache import ROWS, Cache
from gacc.recipes.backbones.hf import delta_net, packing, trials
from gacc.recipes.backbones.hf.parallel import ROPES_BY_LENGTH

_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What a forward may call its cache, both as an argument and in its output."""
_TRIAL_STEPS = 3


class LibraryCache(Cache):
    """Rows are padded at their starts."""

    def __init__(self, config: Any, is_in_stages: bool) -> None:
        self._is_in_stages = is_in_stages
        self._held: dict[str, Any] = {}
        """The model's cache, under the name of its argument."""
        self._length = 0
        self._turning_point = _turning_point(config)

    @property
    def is_held(self) -> bool:
        """Whether the model has returned a cache."""
        return bool(self._held)

    def batch(self, rows: Sequence[list[int]]) -> Batch:
        width = max(map(len, rows))
        if self._length == self._turning_point:
            self._held = {}
            self._length = 0
        count = width - self._length
        self._length = width
        mask = torch.arange(width) >= torch.tensor([[width - len(row)] for row in rows])
        fields: dict[str, Any] = {
            "tokens": torch.tensor([[0] * (count - len(row)) + row[-count:] for row in rows]),
            "predict_indices": count * torch.arange(1, len(rows) + 1) - 1,
            "position_ids": (mask.cumsum(1)[:, -count:] - 1).clamp(min=0),
            "cache": self,
        }
        if any(len(row) < width for row in rows):
            fields["attention_mask"] = mask.long()
        return fields

    def call(self, model: nn.Module, batch: Batch, own_attention: str, input_ids: Tensor) -> Any:
        """The model's output. `own_attention` names the function that gacc's has replaced, if it has."""
        takes = inspect.signature(type(model).forward).parameters
        inputs = {name: batch[name] for name in ("position_ids", "attention_mask") if name in batch and name in takes}
        with _attending_as_built(model, own_attention), delta_net.without_advice():
            output = model(input_ids=input_ids, **inputs, **self._held, use_cache=True, return_dict=True)
        self._held = {name: output[name] for name in _NAMES if name in takes and name in output}
        if self._is_in_stages:
            self._fill_other_stages(input_ids)
        return output

    def _fill_other_stages(self, like: Tensor) -> None:
        """Gives other pipeline stages' layers blank keys, since the model sizes its masks by its first layers."""
        for cache in self._held.values():
            for layer in getattr(cache, "layers", ()):
                if hasattr(layer, "get_mask_sizes") and layer.get_seq_length() < self._length:
                    blank = like.new_zeros(len(like), 1, like.size(1), 1, dtype=torch.float32)
                    layer.update(blank, blank)


@contextlib.contextmanager
def _attending_as_built(model: Any, own_attention: str) -> Iterator[None]:
    if model.config._attn_implementation != packing.NAME:
        yield
        return
    packing.disable(model, own_attention)
    try:
        yield
    finally:
        model.config._attn_implementation = packing.NAME


def _turning_point(config: Any) -> int | None:
    """The length past which LongRoPE turns all the keys by other angles, so that the cached ones are of no use."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def rows_at_once(new_cache: Callable[[], LibraryCache], config: Any, logits: trials.Logits, like: Tensor) -> int:
    """How many rows a model can continue together with its cache. 0 if it then gives other logits than without.

    `like` is a float on the model's device.
    """
    device = like.device
    ids = [(5 + 7 * index) % config.vocab_size for index in range(2 * trials.TOKENS)]
    rows = [ids[: trials.TOKENS], ids[trials.TOKENS + 3 :]]
    whole = [logits({"tokens": torch.tensor([row], device=device)})[0, -_TRIAL_STEPS:].float() for row in rows]

    def agrees(count: int) -> bool:
        cache = new_cache()
        steps = []
        try:
            for left_out in reversed(range(_TRIAL_STEPS)):
                batch = cache.batch([row[: len(row) - left_out] for row in rows[:count]])
                steps.append(logits({name: x.to(device) if isinstance(x, Tensor) else x for name, x in batch.items()}))
        except (torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except (InputError, RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError):
            return False
        if not cache.is_held:
            return False
        found = torch.stack(steps, 1).float()
        expected = torch.stack(whole[:count])
        return bool(found.isfinite().all()) and not trials.differ(found, expected, compute_dtype(like))

    # Such angles depend on the longest row, so one prompt would change another's text.
    turns_by_length = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ROPES_BY_LENGTH)
    if not turns_by_length and agrees(len(rows)):
        return ROWS
    return int(agrees(1))
