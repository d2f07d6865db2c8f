"""Writing a `transformers` model as its source was stored, a tensor at a time."""

import importlib
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.errors import InputError
from gacc.recipes.backbones.hf import settings
from gacc.recipes.backbones.hf.names import StoredNames
from gacc.recipes.backbones.hf.traced import Traced, Untraceable, compute
from gacc.recipes.hub import config_file
from gacc.recipes.hub.original import Original, Spelling, weights_dtype

log = logging.getLogger(__name__)


def save(skeleton: Any, stored_config: Any, state: LazyState, original: Original, folder: Path) -> None:
    """Saves `state` for the model that `skeleton` is a copy of, on the meta device."""
    _require_same_shapes(state, skeleton.state_dict())
    keeps_ties = _keeps_ties(skeleton, state)
    names = StoredNames(skeleton, original.names)
    if original.names:
        skeleton._weight_conversions = names.conversions()
    weights, optional = _reverted(skeleton, state, _left_out(skeleton, keeps_ties))
    carried = names.unused(_keeps_head(skeleton, stored_config))
    spelling = Spelling(names.canonical, carried, f"{skeleton.base_model_prefix}.")
    vocabulary = stored_config.get_text_config().vocab_size, skeleton.config.get_text_config().vocab_size
    original.completed(weights, optional, spelling, vocabulary).save(folder)

    config = _config(skeleton, stored_config, original)
    # `transformers` ties nothing whose two stored copies differ, but other loaders go by the key.
    config_file.write(folder, config if keeps_ties else settings.untied(config), weights_dtype(state))


def unused(skeleton: Any, stored_config: Any, original: Original) -> list[str]:
    """The stored tensors that an export carries over."""
    return StoredNames(skeleton, original.names).unused(_keeps_head(skeleton, stored_config))


def is_text_part(skeleton: Any, stored_config: Any) -> bool:
    """Whether `transformers` built only the language model of one that has towers, as it does for Qwen3.5."""
    return type(skeleton.config) is stored_config.sub_configs.get("text_config")


def _keeps_head(skeleton: Any, stored_config: Any) -> bool:
    return is_text_part(skeleton, stored_config) or type(skeleton).__name__ in (stored_config.architectures or ())


def _config(skeleton: Any, stored_config: Any, original: Original) -> dict[str, Any]:
    source = original.source
    architecture = type(skeleton).__name__
    if not is_text_part(skeleton, stored_config):
        stored = config_file.with_architecture(source.config, architecture)
        return settings.updated(stored, stored_config, skeleton.config) | settings.labels(skeleton)
    text = settings.updated(source.config.get("text_config") or {}, stored_config.text_config, skeleton.config)
    if original.names:
        return settings.with_text_model(source.config, text)
    log.warning("There are no weights for the towers of model.pretrained=%s, so this is its text model.", source.name)
    return config_file.with_architecture(text, architecture) | {"model_type": skeleton.config.model_type}


def _left_out(skeleton: Any, keeps_ties: bool) -> set[str]:
    """The tensors that `save_pretrained` does not write."""
    names = set(skeleton._keys_to_ignore_on_save or ())
    if keeps_ties:
        library = importlib.import_module("transformers.modeling_utils")
        kept = library.remove_tied_weights_from_state_dict(skeleton.state_dict(), skeleton)
        names |= skeleton.state_dict().keys() - kept.keys()
    return names


def _reverted(skeleton: Any, state: LazyState, left_out: set[str]) -> tuple[LazyState, set[str]]:
    """The tensors as they are stored, such as one for each expert, and what the names in `left_out` have become."""
    needed = _converted(skeleton, state, [name for name in skeleton.state_dict() if name not in left_out])
    optional = _converted(skeleton, state, [name for name in skeleton.state_dict() if name in left_out])
    return replace(state, tensors=needed | optional), set(optional)


def _converted(skeleton: Any, state: LazyState, names: list[str]) -> dict[str, LazyTensor]:
    revert = importlib.import_module("transformers.modeling_utils").revert_weight_conversion
    try:
        stored = revert(skeleton, {name: Traced(state.tensors[name].like, state.tensors[name]) for name in names})
    except Untraceable:
        stored = revert(skeleton, {name: state[name] for name in names})
    results: dict[int, list[Tensor]] = {}
    return {
        name: LazyTensor(x.like, partial(compute, x, results)) if isinstance(x, Traced) else LazyTensor.of(x)
        for name, x in stored.items()
    }


def _require_same_shapes(state: LazyState, expected: dict[str, Tensor]) -> None:
    ours = {(name, tensor.like.shape) for name, tensor in state.tensors.items()}
    if odd := ours ^ {(name, tensor.shape) for name, tensor in expected.items()}:
        raise InputError(
            f"The weights and the model that transformers builds from config.json differ in {min(odd)[0]}. "
            "A task that changes the model needs an `export` of its own."
        )


def _keeps_ties(skeleton: Any, state: LazyState) -> bool:
    first: dict[int, str] = {}
    ties = {name: first.setdefault(id(p), name) for name, p in skeleton.named_parameters(remove_duplicate=False)}
    return all(name == other or torch.equal(state[name], state[other]) for name, other in ties.items())
