"""Building a `transformers` model with no weights in memory, and saying where each parameter's first values are."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from gacc.launcher.model import meta
from gacc.launcher.model.first_weights import Start
from gacc.recipes.backbones.hf import loading
from gacc.recipes.backbones.hf.initialisation import Initialiser
from gacc.recipes.backbones.hf.slices import weight_source
from gacc.recipes.backbones.hf.traced import Traced, Untraceable, ancestry, compute
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
}
"""A tensor of any other dtype is traced as bytes, and refused if a parameter depends on it."""


def trace(skeleton: Any, source: Pretrained, stored: Mapping[str, StoredTensor], style: str) -> Any:
    """What `loading.load` gives, with only its buffers read. Parameters are `Traced`, or meta if they start anew."""
    config = skeleton.config
    if loading.needs_other_files(config, source):
        raise Untraceable("transformers reads more files for it")
    state = {name: Traced(_like(tensor), tensor) for name, tensor in stored.items()}
    with (
        loading.without_the_report(),
        hooks.register_module_parameter_registration_hook(_missing_to_meta),  # type: ignore[arg-type]
        hooks.register_module_buffer_registration_hook(_read_buffer),  # type: ignore[arg-type]
    ):
        model, found = type(skeleton).from_pretrained(None, config=config, state_dict=state, **loading.OPTIONS)
    for parameter in model.parameters():
        if isinstance(parameter, Traced) and parameter.is_floating_point():
            _require_unquantised(parameter)
    loading.enforce(model, found, source, style)
    return model


def _require_unquantised(parameter: Traced) -> None:
    for origin in ancestry(parameter):
        if isinstance(origin, StoredTensor):
            origin.require_unquantised()


def _like(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=_DTYPES.get(tensor.dtype, torch.uint8), device="meta")


def _on_meta(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)


def _missing_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    """Keeps `transformers` from drawing the parameters that the files lack, which may be all of them."""
    is_loaded = isinstance(parameter, Traced) or getattr(parameter, "_is_hf_initialized", False)
    return None if is_loaded or parameter.is_meta else _on_meta(parameter)


def _read_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
    """Gives a stored buffer its values at once. Buffers are small, and every rank holds them whole."""
    if not isinstance(buffer, Traced):
        return None
    values = compute(buffer).clone()
    vars(values)["_is_hf_initialized"] = True  # Else `_init_weights` would overwrite it.
    return values


@contextlib.contextmanager
def without_matrices() -> Iterator[None]:
    """Like `meta.deferring`, but vectors keep their values, since some are set only by their constructor."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.dim() > 1:
            meta.replace_data(parameter, _on_meta(parameter))

    with hooks.register_module_parameter_registration_hook(to_meta):
        yield


def take_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Replaces a model's parameters with meta ones, ties kept, and returns what they were by every name."""
    taken: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    replacements = {id(parameter): _on_meta(parameter) for parameter in taken.values()}
    for name, parameter in taken.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, replacements[id(parameter)])
    return taken


def starts(model: nn.Module, taken: Mapping[str, Tensor], skeleton: Any, is_loaded: bool) -> dict[str, Start]:
    """The first values of each parameter, given what `take_parameters` returned. Tokens may have been added since."""
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise Untraceable(f"its constructor makes {name} from its weights")
    initialiser = Initialiser(skeleton, torch.initial_seed())
    found: dict[str, Start] = {}
    for name, parameter in model.named_parameters():
        tensor = taken.get(name, parameter)
        if tensor.is_meta or not is_loaded:
            found[name] = initialiser.start(name, parameter, tensor)
        elif isinstance(tensor, Traced) and tensor.shape[1:] == parameter.shape[1:]:
            found[name] = weight_source(tensor, parameter.shape)
        else:
            raise Untraceable(f"transformers makes {name} from more than its stored values")
    return found
