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
    stored_vocab_size = stored_config.get_text_config().vocab_size
    trained_vocab_size = skeleton.config.get_text_config().vocab_size
    exported = original.completed(weights, optional, spelling, (stored_vocab_size, trained_vocab_size))
    exported.save(folder)

    config = _config(skeleton, stored_config, original)
    if not keeps_ties:  # `transformers` ties nothing whose two stored copies differ, but other loaders go by the key.
        config = settings.untied(config)
    config_file.write(folder, config, weights_dtype(state))


def unused(skeleton: Any, stored_config: Any, original: Original) -> list[str]:
    """The stored tensors that an export carries over."""
    return StoredNames(skeleton, original.names).unused(_keeps_head(skeleton, stored_config))


def is_text_part(skeleton: Any, stored_config: Any) -> bool:
    """Whether `transformers` built only the language model of one that has towers, as it does for Qwen3.5."""
    return type(skeleton.config) is stored_config.sub_configs.get("text_config")


def _keeps_head(skeleton: Any, stored_config: Any) -> bool:
    """Whether the model has the head that the source was saved with."""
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
    """The tensors in their stored layout, such as one for each expert, and the stored names of those in `left_out`."""
    needed = _converted(skeleton, state, [name for name in skeleton.state_dict() if name not in left_out])
    optional = _converted(skeleton, state, [name for name in skeleton.state_dict() if name in left_out])
    return replace(state, tensors=needed | optional), set(optional)


def _converted(skeleton: Any, state: LazyState, names: list[str]) -> dict[str, LazyTensor]:
    revert = importlib.import_module("transformers.modeling_utils").revert_weight_conversion
    traced = {name: Traced(state.tensors[name].like, state.tensors[name]) for name in names}
    try:
        stored = revert(skeleton, traced)
    except Untraceable:  # The conversion needs values, so all the tensors are read at once.
        stored = revert(skeleton, {name: state[name] for name in names})

    cache: dict[int, list[Tensor]] = {}
    converted = {}
    for name, tensor in stored.items():
        if isinstance(tensor, Traced):
            converted[name] = LazyTensor(tensor.like, partial(compute, tensor, cache))
        else:
            converted[name] = LazyTensor.of(tensor)
    return converted


def _require_same_shapes(state: LazyState, expected: dict[str, Tensor]) -> None:
    trained = {(name, tensor.like.shape) for name, tensor in state.tensors.items()}
    built = {(name, tensor.shape) for name, tensor in expected.items()}
    if trained != built:
        name, _ = min(trained ^ built)
        raise InputError(
            f"The weights and the model that transformers builds from config.json differ in {name}. "
            "A task that changes the model needs an `export` of its own."
        )


def _keeps_ties(skeleton: Any, state: LazyState) -> bool:
    """Whether the tensors that the model ties are still equal. A merged adapter may have changed one."""
    first_names: dict[int, str] = {}
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(id(parameter), name)
        if name != first_name and not torch.equal(state[name], state[first_name]):
            return False
    return True
