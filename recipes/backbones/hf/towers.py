"""The parts of a `transformers` model that read images or sound. Text never reaches them, so no rank holds them."""

from collections.abc import Iterable
from typing import Any

_TOWERS = ("vision_tower", "vision_model", "visual", "image_encoder", "image_embed", "audio_tower", "audio_embed")
_PROJECTORS = ("multi_modal_projector", "visual_projection", "vision_embed_tokens", "connector")
_EMBEDDERS = ("embed_vision", "embed_audio")
NAMES = frozenset((*_TOWERS, *_PROJECTORS, *_EMBEDDERS))
_RUNS_ITS_EMBEDDERS = ("gemma3n",)
"""Model types that call their embedders even on text alone."""


def is_in_one(name: str) -> bool:
    return not NAMES.isdisjoint(name.split("."))


def remove(model: Any, unless_in: Iterable[str] = ()) -> None:
    """Takes the towers and their projectors out of a model, except one that has a tensor among `unless_in`."""
    if not model.config.sub_configs:
        return
    removable = NAMES
    if model.config.model_type in _RUNS_ITS_EMBEDDERS:
        removable = NAMES.difference(_EMBEDDERS)
    needed = tuple(unless_in)
    for path in dict(model.named_modules()):
        parent, _, name = path.rpartition(".")
        if name not in removable or is_in_one(parent):
            continue
        if not any(tensor_name.startswith(f"{path}.") for tensor_name in needed):
            setattr(model.get_submodule(parent), name, None)
