"""Each trainable parameter's precision, weight decay and learning rate."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from gacc.launcher.config import schema
from gacc.launcher.errors import InputError
from gacc.launcher.model import token_rows
from gacc.ops.layout import TensorSpec, matches
from gacc.ops.shard import Rule

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(requested: str, device: torch.device) -> str:
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    if requested == "bf16" and not has_bf16:
        raise InputError(f"precision=bf16: {torch.cuda.get_device_name(device)} has no bf16. Use fp16 or fp32.")
    if requested != "auto":
        return requested
    return "fp32" if device.type == "cpu" else "bf16" if has_bf16 else "fp16"


def _check(parameters: dict[str, nn.Parameter]) -> None:
    if not parameters:
        raise InputError("The task's model has no parameter with requires_grad=True, so there is nothing to train.")
    owners: dict[int, str] = {}
    for name, parameter in parameters.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InputError(f"{name} belongs to a lazy module. Run one batch through the model in `model()`.")
        if parameter.dtype not in DTYPES.values():
            raise InputError(f"{name} is {parameter.dtype}. gacc trains float32, bfloat16 and float16 parameters.")
        if parameter.numel() and (other := owners.setdefault(_identity(parameter), name)) != name:
            raise InputError(
                f"{other} and {name} are two parameters over the same memory. "
                "To tie them, assign the parameter itself: `b.weight = a.weight`."
            )


def _identity(parameter: nn.Parameter) -> int:
    return hash((parameter.untyped_storage()._cdata, parameter.storage_offset()))


def _stays_fp32(module: nn.Module) -> bool:
    """Whether a module is a norm or holds only vectors: those are small, and some need fp32 parameters."""
    return isinstance(module, nn.LayerNorm | nn.RMSNorm) or all(p.dim() < 2 for p in module.parameters())


def describe(model: nn.Module, dtype: torch.dtype, blocks: Sequence[nn.Module] = ()) -> list[TensorSpec]:
    """The trainable parameters in backward order, taken as the reverse of their order in the model."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    _check(parameters)
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    dtypes = working_dtypes(model, parameters, dtype)
    inner = {m for block in blocks for m in block.modules() if not isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    outer = {id(p) for module in model.modules() if module not in inner for p in module.parameters(recurse=False)}
    lr_scales = {id(layer.lora_rows): layer.token_lr_scale for layer in token_rows.layers(model).values()}
    return [
        TensorSpec(name, tuple(p.shape), dtypes[name], owners[id(p)] > 1, id(p) not in outer, lr_scales.get(id(p), 1.0))
        for name, p in reversed(parameters.items())
    ]


def working_dtypes(
    model: nn.Module, parameters: Mapping[str, nn.Parameter], dtype: torch.dtype
) -> dict[str, torch.dtype]:
    """The dtypes that some of a model's parameters are held in, in a run of precision `dtype`.

    In fp32 every parameter keeps the dtype that the model gave it. In low precision they become `dtype`,
    except that norms, and the fp32 parameters of a model that mixes precisions itself, stay as they are.
    """
    mixed = len({p.dtype for p in parameters.values()}) > 1
    norms = {id(p) for module in model.modules() if _stays_fp32(module) for p in module.parameters(recurse=False)}

    def working(p: nn.Parameter) -> torch.dtype:
        # A gradient hook may not change its gradient's dtype, as one with an fp32 mask would.
        is_hooked = p._backward_hooks or p._post_accumulate_grad_hooks
        keeps = dtype == torch.float32 or (p.dtype == torch.float32 and (mixed or id(p) in norms or is_hooked))
        return p.dtype if keeps else dtype

    return {name: working(p) for name, p in parameters.items()}


def renormalised(model: nn.Module) -> list[nn.Parameter]:
    """The weights of the embeddings with `max_norm`, whose lookups change them."""
    layers = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    weights = (layer._parameters.get("weight") for layer in layers if layer.max_norm is not None)
    return [weight for weight in weights if weight is not None]


def without_numbers(names: Iterable[str]) -> list[str]:
    """The different names that remain when `*` stands for the number of a block."""
    return list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names))


def warn_of_idle(key: str, patterns: Iterable[str], names: Sequence[str], kind: str = "parameter") -> None:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            log.warning("%s: %r matches no %s; they have names like %s", key, pattern, kind, names[0])


def rules(tensors: Sequence[TensorSpec], optimizer: schema.Optimizer) -> dict[str, Rule]:
    names = [tensor.name for tensor in tensors]
    warn_of_idle("optimizer.no_decay", optimizer.no_decay, names, "trainable parameter")
    warn_of_idle("optimizer.lr_multipliers", optimizer.lr_multipliers, names, "trainable parameter")
    multipliers = optimizer.lr_multipliers.items()

    def rule(tensor: TensorSpec) -> Rule:
        # Decay would draw token rows back to those that were never learnt, and at their higher rate.
        is_spared = token_rows.is_rows(tensor.name) or any(matches(tensor.name, p) for p in optimizer.no_decay)
        factor = next((factor for p, factor in multipliers if matches(tensor.name, p)), 1.0)
        return Rule(decays=len(tensor.shape) >= 2 and not is_spared, lr_multiplier=factor * tensor.lr_scale)

    return {tensor.name: rule(tensor) for tensor in tensors}
