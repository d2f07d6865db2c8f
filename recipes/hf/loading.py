"""Filling a `transformers` model from its files, and accounting for every tensor."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from gacc.launcher.model import meta
from gacc.recipes.hf.traced import Traced, Untraceable, ancestry, compute
from gacc.recipes.pretrained import weights
from gacc.recipes.pretrained.source import Pretrained
from gacc.recipes.pretrained.stored import StoredTensor

log = logging.getLogger(__name__)

_POOLER = re.compile(r"(^|\.)pooler(_\w+)?\.")
_OPTIONS = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
_OPTIONS |= {"use_kernels": False}  # Else it fetches kernels from the hub, for a device that is not the run's.
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool}


@contextlib.contextmanager
def _without_the_report() -> Iterator[None]:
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
    mapping = {f"^{re.escape(tensor.key)}$": name for name, tensor in stored.items() if tensor.key != name}
    more = {"key_mapping": mapping} if mapping else {}
    with _without_the_report():
        model, found = auto.from_pretrained(
            source.weights_folder(), config=config, use_safetensors=True, trust_remote_code=False, **_OPTIONS, **more
        )
    _enforce(model, found, source, style)
    return model


def trace(skeleton: Any, source: Pretrained, stored: Mapping[str, StoredTensor], style: str) -> Any:
    """What `load` gives, with only its buffers read. Parameters are `Traced`, or meta ones if they start anew."""
    config, folder = skeleton.config, source.weights_folder()
    has_adapter = folder is not None and (folder / "adapter_config.json").exists()
    if has_adapter or getattr(type(config), "extra_files", None) or getattr(config, "transformers_weights", None):
        raise Untraceable("transformers reads more files for it")
    state = {name: Traced(_like(tensor), tensor) for name, tensor in stored.items()}
    with (
        _without_the_report(),
        meta.deferring(False),
        hooks.register_module_parameter_registration_hook(_missing_to_meta),  # type: ignore[arg-type]
        hooks.register_module_buffer_registration_hook(_read_buffer),  # type: ignore[arg-type]
    ):
        model, found = type(skeleton).from_pretrained(None, config=config, state_dict=state, **_OPTIONS)
    for parameter in model.parameters():
        for origin in ancestry(parameter) if isinstance(parameter, Traced) and parameter.is_floating_point() else ():
            if isinstance(origin, StoredTensor):
                origin.require_unquantised()
    _enforce(model, found, source, style)
    return model


def _like(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=_DTYPES.get(tensor.dtype, torch.uint8), device="meta")


def _on_meta(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)


def _missing_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    """Keeps `transformers` from drawing the parameters that the files lack, which may be all of them."""
    is_loaded = isinstance(parameter, Traced) or getattr(parameter, "_is_hf_initialized", False)
    return None if is_loaded or parameter.is_meta else _on_meta(parameter)


def _read_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
    if not isinstance(buffer, Traced):
        return None
    values = compute(buffer).clone()
    vars(values)["_is_hf_initialized"] = True  # Else `_init_weights` would overwrite it.
    return values


@contextlib.contextmanager
def without_matrices() -> Iterator[None]:
    """Like `meta.deferring`, but vectors keep their values, which for some only the constructor knows."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.dim() > 1:
            meta.replace_data(parameter, _on_meta(parameter))

    with meta.deferring(False), hooks.register_module_parameter_registration_hook(to_meta):
        yield


def take_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Replaces a model's parameters with meta ones, ties kept, and returns what they were by every name."""
    taken: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    replacements = {id(parameter): _on_meta(parameter) for parameter in taken.values()}
    for name, parameter in taken.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, replacements[id(parameter)])
    return taken


def _enforce(model: Any, found: Mapping[str, Any], source: Pretrained, style: str) -> None:
    body = {id(p) for name, p in model.base_model.named_parameters() if not _POOLER.search(name)}
    body = set() if model.base_model is model else body
    head = {name for name, p in model.named_parameters(remove_duplicate=False) if body and id(p) not in body}
    report = weights.LoadReport(
        missing=list(found["missing_keys"]),
        # A classifier for another number of labels starts anew.
        misshapen=[each for each in found["mismatched_keys"] if style != "labelled" or each[0] not in head],
        unused=[name for name in found["unexpected_keys"] if _is_of_the_body(name, model)],
    )
    report.enforce(source, () if style == "causal" else head)


def _is_of_the_body(name: str, model: Any) -> bool:
    tops = {model.base_model_prefix, *(child for child, _ in model.base_model.named_children())}
    return name.partition(".")[0] in tops and not _POOLER.search(name) and not name.endswith((".masked_bias", "_ids"))


def grow_vocabulary(model: Any, size: int) -> None:
    before = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False)}
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is not None and head is not model.get_input_embeddings().weight:  # Resizing would tie it by the config.
        model.config.tie_word_embeddings = False
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if name in before and len(parameter) > before[name][0]:
            weights.grow(parameter, before[name][0])


def warn_of_lost_towers(model: Any, source: Pretrained) -> None:
    built = model.config.to_dict()
    if lost := [
        key
        for key, value in source.config.items()
        if re.fullmatch(r"(vis|aud|image)\w*_config", key) and value and key not in built
    ]:
        log.warning(
            "model.pretrained=%s has a %s, and transformers builds this model without that tower. Only the text model "
            "is trained and exported.",
            source.name,
            " and ".join(lost),
        )
