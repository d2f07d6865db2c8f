"""The parts of a `transformers` model that read images or sound. Text never reaches them, so no rank holds them."""

from collections.abc import Iterable
from typing import Any

_TOWERS = ("vision_tower", "vision_model", "visual", "image_encoder", "image_embed", "audio_tower", "audio_embed")
_PROJECTORS = ("multi_modal_projector", "visual_projection", "vision_embed_tokens", "connector")
_EMBEDDERS = ("embed_vision", "embed_audio")
NAMES = frozenset((*_TOWERS, *_PROJECTORS, *_EMBEDDERS))
_RUNS_ITS_EMBEDDERS = ("gemma3n",)
"""Types that call those on every row of ids."""


def is_in_one(name: str) -> bool:
    return not NAMES.isdisjoint(name.split("."))


def remove(model: Any, unless_in: Iterable[str] = ()) -> None:
    """Takes the towers and their projectors out of a model, except one that has a tensor among `unless_in`."""
    if not model.config.sub_configs:
        return
    names = NAMES.difference(_EMBEDDERS) if model.config.model_type in _RUNS_ITS_EMBEDDERS else NAMES
    needed = tuple(unless_in)
    for path in [path for path, _ in model.named_modules()]:
        parent, _, name = path.rpartition(".")
        if name in names and not is_in_one(parent) and not any(each.startswith(f"{path}.") for each in needed):
            setattr(model.get_submodule(parent), name, None)
