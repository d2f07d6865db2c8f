"""Writing the weights and `config.json` that `save_pretrained` would, a tensor at a time."""

import importlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.errors import InputError
from gacc.recipes.hf.traced import Traced, Untraceable, compute


def save(skeleton: Any, state: LazyState, folder: Path) -> None:
    """Saves `state` for the model that `skeleton` is a copy of, on the meta device."""
    library = importlib.import_module("transformers.modeling_utils")
    expected = skeleton.state_dict()
    _require_same_shapes(state, expected)
    for name in skeleton._keys_to_ignore_on_save or ():
        expected.pop(name, None)
    if _keeps_ties(skeleton, state):
        expected = library.remove_tied_weights_from_state_dict(expected, skeleton)
    else:  # `transformers` ties nothing whose two stored copies differ.
        skeleton.config.tie_word_embeddings = False
    traced = {name: Traced(state.tensors[name].like, state.tensors[name]) for name in expected}
    try:
        stored = library.revert_weight_conversion(skeleton, traced)
    except Untraceable:
        stored = library.revert_weight_conversion(skeleton, {name: state[name] for name in expected})
    results: dict[int, list[Tensor]] = {}
    tensors = {
        name: LazyTensor(x.like, partial(compute, x, results)) if isinstance(x, Traced) else LazyTensor.of(x)
        for name, x in stored.items()
    }
    replace(state, tensors=tensors).save(folder)
    first = next(name for name, parameter in skeleton.named_parameters() if parameter.is_floating_point())
    _set_dtype(skeleton.config, state.tensors[first].like.dtype)
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.save_pretrained(folder)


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


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            _set_dtype(inner, dtype)
