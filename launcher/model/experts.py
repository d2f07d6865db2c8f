"""Stacked experts, in the form that `transformers` gives them: finding them and their routers, and running them.

Such a module holds each projection as one tensor, whose first dimension counts the experts. It is called with the
tokens [tokens, width], and with each token's experts and their weights, both [tokens, top_k].
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from gacc.launcher.model import dropout, quantised
from gacc.ops import fused
from gacc.ops.dropout import Mask, keys
from gacc.ops.grouped import Routing
from gacc.ops.torch_private import in_func_transform, own_modules, own_parameters, tree_map_only
from gacc.ops.uncompiled import uncompiled
from gacc.ops.unwatched import unwatched

GATE_UP = "gate_up_proj"
DOWN = "down_proj"
ADAPTERS = "_lora"
"""With a projection's name before it, the name of the child that holds its adapters."""
_FLAGS = ("has_gate", "has_bias", "is_transposed")
_ROUTERS = ("gate", "router")


def find(model: nn.Module) -> dict[str, nn.Module]:
    """A model's modules of stacked experts, by name."""
    return {name: module for name, module in model.named_modules() if is_stacked(module)}


def is_stacked(module: nn.Module | None) -> bool:
    return module is not None and all(flag in vars(module) for flag in _FLAGS)


def projections(module: Any) -> tuple[str, str]:
    """The names of a module's two stacks of matrices."""
    return GATE_UP if module.has_gate else "up_proj", DOWN


def stacked_places(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """The holder and name of each tensor whose first dimension counts the experts: matrices, biases and adapters."""
    found: list[tuple[nn.Module, str]] = []
    for name in projections(module):
        if own_parameters(module).get(name) is not None or quantised.weight_of(module, name) is not None:
            found.append((module, name))
        if own_parameters(module).get(f"{name}_bias") is not None:
            found.append((module, f"{name}_bias"))
        adapters = own_modules(module).get(name + ADAPTERS)
        if adapters is not None:
            found += [(adapters.get_submodule(factor), "weight") for factor in ("lora_A", "lora_B")]
    return found


def stacked_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters among `stacked_places`."""
    found = [own_parameters(holder).get(name) for holder, name in stacked_places(module)]
    return [parameter for parameter in found if parameter is not None]


def count(module: nn.Module) -> int:
    """The number of experts that a module holds."""
    return _layer(module, DOWN).weight.shape[0]


# Routers.


def routers(model: nn.Module) -> list[nn.Module]:
    """The modules beside stacked experts that choose among them."""
    found = []
    for module in model.modules():
        children = own_modules(module)
        if any(map(is_stacked, children.values())):
            found += [children[name] for name in _ROUTERS if children.get(name) is not None]
    return found


def route_in_fp32(model: nn.Module) -> None:
    """Takes the routers out of autocast. In bf16 close scores tie, and rounding then chooses a token's experts."""
    for router in routers(model):
        if "forward" not in vars(router) and list(router.parameters()):
            # A method. The compiler would tell blocks apart by any other object that they call.
            vars(router)["forward"] = types.MethodType(forward, router)


def forward(router: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A router's method. Under this name it pickles as the ordinary one."""
    like = next(parameter for parameter in router.parameters() if parameter.is_floating_point())
    device_type = like.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return type(router).forward(router, *args, **kwargs)
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(like.dtype) if x.is_floating_point() else x, (args, kwargs))
    with torch.autocast(device_type, enabled=False):
        return type(router).forward(router, *args, **kwargs)


# Running the experts.


def run(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs, from grouped products."""
    # A compiled graph could not write gradients to their sinks.
    return uncompiled(_run)(module, hidden_states, top_k_index, top_k_weights)


class Masks(NamedTuple):
    """The dropout of the inputs of the two projections' adapters, with a row for each token."""

    first: Mask | None
    second: Mask | None


def token_masks(module: nn.Module, x: Tensor) -> Masks:
    masks = []
    for name in projections(module):
        adapters: Any = own_modules(module).get(name + ADAPTERS)
        like = None if adapters is None else adapters.lora_A.weight
        masks.append(None if like is None else dropout.token_mask(len(x), like, adapters.lora_dropout))
    return Masks(*masks)


@unwatched
def _run(module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    if not x.numel():
        return x.clone()
    return compute(module, x, choices, weights, token_masks(module, x))


def compute(module: Any, x: Tensor, choices: Tensor, weights: Tensor, masks: Masks, first_expert: int = 0) -> Tensor:
    """`run`, on some tokens. `choices` count from `first_expert`, which is the number of the first that is here."""
    first = _layer(module, projections(module)[0])
    second = _layer(module, DOWN)
    routing = Routing.of(choices, first.weight.shape[0])
    sorted_weights = weights.flatten().index_select(0, routing.order)
    chosen = routing.experts + first_expert if first_expert else routing.experts
    mask = masks.second
    if mask is not None:  # This input has a row for each assignment.
        mask = mask._replace(rows=keys(mask.rows[routing.tokens].long(), chosen))

    inner = fused.grouped_linear(x, first, routing, masks.first, takes_tokens=True)
    if getattr(module, "has_post_expert_norm", False):
        inner = _activation(module)(inner)
        outputs = fused.grouped_linear(inner, second, routing, mask)
        normed = module._apply_post_expert_norm(outputs, chosen)
        return routing.summed(normed * sorted_weights[:, None]).to(x.dtype)

    # The second projection is linear, so the weights can go on its narrower input.
    inner = _weighted_activation(module, inner, sorted_weights)
    out = fused.grouped_linear(inner, second._replace(bias=None), routing, mask, sums=True)
    if second.bias is not None:
        by_expert = weights.new_zeros(len(x), len(second.bias)).scatter_add(1, choices, weights)
        out = out + by_expert.to(out.dtype) @ second.bias.to(out.dtype)
    return out.to(x.dtype)


def _layer(module: Any, name: str) -> fused.GroupedLayer:
    weight = quantised.weight_of(module, name)
    return fused.GroupedLayer(
        module,
        getattr(module, name) if weight is None else weight,
        getattr(module, f"{name}_bias") if module.has_bias else None,
        module.is_transposed,
        own_modules(module).get(name + ADAPTERS),
    )


def _activation(module: Any) -> Callable[[Tensor], Tensor]:
    activation: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return activation


def _weighted_activation(module: Any, inner: Tensor, weights: Tensor) -> Tensor:
    """The activation of each row, times its weight. Fused, backward keeps only the two inputs."""
    if _is_swiglu(module):
        return fused.weighted_swiglu(inner, weights)

    def weighted(inner: Tensor, weights: Tensor) -> Tensor:
        return (_activation(module)(inner) * weights[:, None]).to(inner.dtype)

    if not (fused.is_on() and torch.is_grad_enabled()) or in_func_transform():
        return weighted(inner, weights)
    out: Tensor = torch.utils.checkpoint.checkpoint(
        weighted, inner, weights, use_reentrant=False, preserve_rng_state=False
    )
    return out


def _is_swiglu(module: Any) -> bool:
    if not module.has_gate or getattr(module._apply_gate, "__name__", None) != "_default_apply_gate":
        return False
    return type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")
