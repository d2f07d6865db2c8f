"""The adapters that `peft` would skip, refuse or compute in another way, so that only a merged export is right."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from gacc.launcher.model import lora, token_rows
from gacc.launcher.model.first_weights import seeded
from gacc.ops import token_rows as layers_with_rows
from gacc.ops.torch_private import own_modules, own_parameters

_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""The model types on whose `out_proj` peft 0.22 refuses an adapter."""


def faults(model: nn.Module) -> dict[str, str]:
    """Each such layer's name, and what `peft` does with it. More are known once the model has run backward."""
    return dict(_of_adapters(model)) | dict(_of_rows(model))


def explain(found: Mapping[str, str]) -> str:
    """The first fault, and the layers that share it."""
    first, why = next(iter(found.items()))
    others = f" It is one of {len(found):,} such layers." if len(found) > 1 else ""
    return f"peft would get {first} wrong: {why}.{others}"


def _of_adapters(model: nn.Module) -> Iterator[tuple[str, str]]:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    places: Counter[nn.Module] = Counter()
    for module in model.modules():
        places.update(own_modules(module).values())
    read = set(lora.read_directly(model))
    is_linear: dict[type, bool] = {}
    for name, layer in lora.adapted_layers(model).items():
        path, _, own_name = name.rpartition(".")
        if type(layer) not in is_linear:
            is_linear[type(layer)] = not lora.has_own_forward(layer) or _is_linear(layer)
        if not name:
            yield "the model", "it cannot adapt a model that is one layer"
        elif model_type in _MAMBAS and own_name == "out_proj":
            yield name, "it refuses an adapter on that layer of a Mamba"
        elif model_type == "laguna" and ".shared_experts." in name:
            yield name, "it loses the adapters of Laguna's shared experts"
        elif name in read or _is_read_by_torch(model.get_submodule(path), own_name):
            yield name, "the model reads that layer's weight instead of calling it, so peft would skip its adapter"
        elif places[layer] > 1:
            yield name, "the model holds that layer in several places, and peft would adapt only one"
        elif not is_linear[type(layer)]:
            yield name, "that layer has a `forward` of its own, to which peft would add the adapter in another way"


def _is_read_by_torch(parent: nn.Module, name: str) -> bool:
    """Whether one of torch's own modules may use its child `name` without calling it."""
    if isinstance(parent, nn.MultiheadAttention):
        return type(parent).forward is nn.MultiheadAttention.forward and name == "out_proj"
    if isinstance(parent, nn.TransformerEncoderLayer) and type(parent).forward is nn.TransformerEncoderLayer.forward:
        attention = parent.self_attn  # With these settings, inference takes one fused call.
        is_fused = attention.batch_first and attention.in_proj_bias is not None and attention.num_heads % 2 == 0
        return is_fused and bool(parent.activation_relu_or_gelu) and name in ("linear1", "linear2")
    return False


@torch.no_grad()
def _is_linear(layer: Any) -> bool:
    """Whether a change of the weight adds its product with the input to the output, as `peft` takes for granted."""
    trial = copy.copy(layer)
    trial.__class__ = lora.unadapted_class(layer)
    # The copy gets tables of its own, so that the layer keeps its parameters.
    vars(trial).update({name: value.copy() for name, value in vars(layer).items() if isinstance(value, dict)})

    def output(weight: torch.Tensor) -> Any:
        bias = None if layer.bias is None else torch.zeros(len(weight))
        own_parameters(trial).update(weight=weight, bias=bias)
        return type(trial).forward(trial, x)

    with seeded("linear"):
        x = torch.randn(1, 2, layer.in_features) / layer.in_features**0.5
        weight, change = torch.randn(2, layer.out_features, layer.in_features)
        try:
            return torch.allclose(output(weight + change) - output(weight), x @ change.T, atol=1e-3)
        except Exception:  # It takes other arguments, or gives something else than a tensor.
            return False


def _of_rows(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The faults of layers with token rows. `peft` replaces each by a plain lookup or product, times `embed_scale`."""
    names = [name for name, _ in model.named_modules()]
    for name, layer in token_rows.layers(model).items():
        namesakes = [other for other in names if other.endswith(f".{name}")]
        if namesakes:
            yield name, f"it finds a layer with token rows by the end of its name, and so would take {namesakes[0]} too"
        is_plain = type(layer).forward in (layers_with_rows.Embedding.forward, layers_with_rows.Head.forward)
        only_scales = hasattr(layer, "embed_scale") and len(list(layer.parameters())) == 2
        if not (is_plain or only_scales):
            yield name, "that layer has a `forward` of its own, which peft would leave out once its token rows train"
