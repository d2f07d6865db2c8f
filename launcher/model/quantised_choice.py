"""Which of a model's weights `lora.quantize` takes: the frozen matrices in its blocks, stacked experts among them.

Embeddings, the head, routers, norms, biases and convolutions stay as they are. They are small, or rounding them costs
the model much: a router that is a little off sends tokens to other experts.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from gacc.launcher.model import frozen, linear_layers
from gacc.ops.torch_private import own_parameters

_WITHOUT_PRODUCTS = (
    *(nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(ParametrizationList, torch.jit.ScriptModule),
)
"""Modules whose weights are no matrices to multiply by, or are not read as attributes."""
_TABLE = re.compile(r"bias|embed|pos|norm|log|table|conv|scale|mask", re.IGNORECASE)
"""Names of parameters that have a matrix's shape and another use, such as Mamba's `A_log`."""
_EXPERT = re.compile("expert", re.IGNORECASE)
_ROUTER = re.compile("router|routing", re.IGNORECASE)
_ROUTER_CLASS = re.compile(r"(Router|Gate|Gating)$")
_NARROWEST = 64
"""A matrix of a module's own with a shorter side than this saves little, and often mixes or gates."""


def choose(model: nn.Module, blocks: Sequence[nn.Module]) -> list[str]:
    """The names of the weights to quantise. One that several modules hold must qualify in all of them."""
    places = Counter(id(p) for module in model.modules() for p in own_parameters(module).values())
    qualified: set[tuple[nn.Module, str]] = set()
    for block in blocks or [model]:
        qualified.update(_places_in(block))
    if not blocks:
        qualified -= _places_of_head(model)
    counts = Counter(id(own_parameters(module)[name]) for module, name in qualified)
    return [name for name, p in frozen.parameters_of(model).items() if counts[id(p)] == places[id(p)]]


def _places_of_head(model: nn.Module) -> set[tuple[nn.Module, str]]:
    """The last linear layer of a model with no blocks, adapters aside."""
    layers = [layer for name, layer in model.named_modules() if linear_layers.is_linear(layer) and "lora_" not in name]
    return {(layer, "weight") for layer in layers[-1:]}


def _places_in(block: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The module and the name of each matrix in a block that the block multiplies by, less its routers'."""
    mixtures = _mixtures(block)
    for path, module in block.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            full_name = f"{path}.{name}".lstrip(".")
            if _is_factor(module, full_name, parameter) and not _is_router(module, full_name, parameter, mixtures):
                yield module, name


def _is_factor(module: nn.Module, name: str, parameter: Tensor) -> bool:
    if isinstance(module, _WITHOUT_PRODUCTS) or parameter.dim() not in (2, 3) or min(parameter.shape[-2:]) < 2:
        return False
    own_name = name.rpartition(".")[2]
    if linear_layers.is_linear(module):
        return own_name == "weight"
    if _TABLE.search(own_name) or "Norm" in type(module).__name__:
        return False
    if parameter.dim() == 3 or isinstance(module, nn.MultiheadAttention) or _EXPERT.search(name):
        return True
    return min(parameter.shape) >= _NARROWEST


def _mixtures(block: nn.Module) -> list[tuple[str, int]]:
    """For each set of experts in a block, the start of the names of the module around it, and its size."""
    found = []
    for path, module in block.named_modules():
        parent = path.rpartition(".")[0]
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and _EXPERT.search(path):
            found.append((parent, len(module)))
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dim() == 3 and _is_factor(module, name, parameter):
                found.append((parent if _EXPERT.search(path) else path, len(parameter)))
    return found


def _is_router(module: nn.Module, name: str, parameter: Tensor, mixtures: Sequence[tuple[str, int]]) -> bool:
    """Whether a matrix is called a router, or lies beside experts and has an output for each."""
    if parameter.dim() != 2:
        return False
    if _ROUTER.search(name) or _ROUTER_CLASS.search(type(module).__name__):
        return True
    if _EXPERT.search(name) or "proj" in name:
        return False
    outputs = parameter.shape[:1] if isinstance(module, nn.Linear) else parameter.shape
    return any(name.startswith(start) and experts in outputs for start, experts in mixtures)
