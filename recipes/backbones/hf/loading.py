"""Filling a `transformers` model from its files, and accounting for every tensor."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from gacc.recipes.backbones.hf import towers
from gacc.recipes.hub import library_config, weights
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor

_POOLER = re.compile(r"(^|\.)pooler(_\w+)?\.")
OPTIONS = {
    "dtype": torch.float32,
    "ignore_mismatched_sizes": True,  # `enforce` refuses them, with a clearer message.
    "output_loading_info": True,
    "use_kernels": False,  # Else it fetches kernels from the hub, for a device that is not the run's.
}


def stored_config(source: Pretrained) -> Any:
    """A new copy of the model's `transformers` config, as its files and `model.config` have it."""
    keys = source.config
    if source.overrides:
        return library_config.from_keys(source, keys)
    return library_config.read(source, source.settings_folder)


@contextlib.contextmanager
def without_the_report() -> Iterator[None]:
    """Hides the `transformers` load report: it calls a missing tensor newly initialised, where gacc may refuse."""
    logger = logging.getLogger("transformers.modeling_utils")

    def is_wanted(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage() or "CONVERSION" in record.getMessage()

    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def load(auto: Any, config: Any, source: Pretrained, stored: Mapping[str, StoredTensor], style: str) -> Any:
    """The model with all its weights in memory."""
    options: dict[str, Any] = dict(OPTIONS)
    unwrapping = {f"^{re.escape(tensor.key)}$": name for name, tensor in stored.items() if tensor.key != name}
    if unwrapping:
        options["key_mapping"] = unwrapping
    with without_the_report():
        model, found = auto.from_pretrained(
            source.weights_folder(), config=config, use_safetensors=True, trust_remote_code=False, **options
        )
    enforce(model, found, source, style)
    return model


def load_dequantised(skeleton: Any, source: Pretrained, stored: Mapping[str, StoredTensor], style: str) -> Any:
    """Like `load`, for quantised files. `transformers` would keep those quantised, or need more packages."""
    if needs_other_files(skeleton.config, source):
        raise source.error(
            "it is quantised, and has an adapter or other weights beside its own, which gacc reads only for an "
            "unquantised model. Move them out of the folder, or name the unquantised model."
        )
    state = {}
    for name, tensor in stored.items():
        values = tensor.load()
        state[name] = values.float() if tensor.is_float else values  # The model then holds these, and no copies.
    with without_the_report():
        model, found = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, **OPTIONS)
    enforce(model, found, source, style)
    return model


def needs_other_files(config: Any, source: Pretrained) -> bool:
    """Whether `from_pretrained` would read weights from files other than `model.safetensors` or its shards."""
    folder = source.weights_folder()
    if folder is not None and (folder / "adapter_config.json").exists():
        return True
    return bool(getattr(type(config), "extra_files", None) or getattr(config, "transformers_weights", None))


def enforce(model: Any, found: Mapping[str, Any], source: Pretrained, style: str) -> None:
    """Refuses or warns of what `from_pretrained` found missing, misshapen or unused."""
    head = _head_names(model)
    misshapen = list(found["mismatched_keys"])
    if style == "labelled":  # A classifier for another number of labels starts anew.
        misshapen = [(name, stored, wanted) for name, stored, wanted in misshapen if name not in head]
    unused = [name for name in found["unexpected_keys"] if _is_surplus(name, model)]
    report = weights.LoadReport(missing=list(found["missing_keys"]), misshapen=misshapen, unused=unused)
    report.enforce(source, () if style == "causal" else head, partial(_shapes, model))
    if source.overrides and _has_own_head(model):  # `transformers` ties nothing whose two stored copies differ.
        weights.refuse_tying(source)


def _shapes(model: Any, source: Pretrained) -> dict[str, torch.Size]:
    """The parameters of a model of this class, under the config of `source`."""
    config = stored_config(source)
    if type(config) is not type(model.config):
        config = config.get_text_config()
    try:
        with torch.device("meta"):
            return {name: parameter.shape for name, parameter in type(model)(config).named_parameters()}
    except Exception as error:  # Each model's class fails in its own way.
        raise source.error(f"transformers cannot build it: {error}") from None


def _has_own_head(model: Any) -> bool:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return head is not None and head is not model.get_input_embeddings().weight


def _head_names(model: Any) -> set[str]:
    """The parameters outside the model's body, and those of its pooler. Empty if it has no separate body."""
    if model.base_model is model:
        return set()
    body = {id(parameter) for name, parameter in model.base_model.named_parameters() if not _POOLER.search(name)}
    if not body:
        return set()
    return {name for name, parameter in model.named_parameters(remove_duplicate=False) if id(parameter) not in body}


def is_of_the_body(name: str, model: Any) -> bool:
    """Whether a tensor belongs to the body, and not to a head. The name may lack the body's prefix."""
    children = [child for child, _ in model.base_model.named_children()]
    top_level = {model.base_model_prefix, *towers.NAMES, *children}
    return name.partition(".")[0] in top_level or _POOLER.match(name) is not None


def _is_surplus(name: str, model: Any) -> bool:
    """Whether an unused tensor is one that the user may have expected to train, such as a layer too many."""
    is_usual = towers.is_in_one(name) or _POOLER.search(name) or name.endswith((".masked_bias", "_ids"))
    return is_of_the_body(name, model) and not is_usual


def grow_vocabulary(model: Any, size: int) -> None:
    """Grows every table that has a row for each token to `size` rows."""
    before = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    if _has_own_head(model):  # Resizing would tie it by the config.
        model.config.tie_word_embeddings = False
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if name in before and len(parameter) > before[name][0]:
            weights.grow(parameter, before[name][0])
