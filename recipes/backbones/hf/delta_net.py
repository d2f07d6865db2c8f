"""The gated delta-rule layers of Qwen3.5, Qwen3-Next and their kin, with packed sequences kept apart.

A layer keeps its class and its parameters, and gets another `forward`. `verify` compares that with the library's.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.launcher.parallel import exchanges
from gacc.launcher.parallel.groups import Groups
from gacc.ops import fused
from gacc.ops.delta_rule import gated_delta_rule
from gacc.ops.short_conv import short_conv
from gacc.ops.uncompiled import uncompiled
from gacc.recipes.backbones.hf import trials
from gacc.recipes.backbones.packing import Packing

_CACHES_AND_MASKS = ("cache", "cache_params", "attention_mask")
_SIZES = ("key_dim", "value_dim", "head_k_dim", "head_v_dim")


class _Projections(NamedTuple):
    """Each is [batch, length, ...]."""

    query_key_value: Tensor
    gate: Tensor
    beta: Tensor
    decay: Tensor


def _project_qwen3_5(layer: Any, x: Tensor) -> _Projections:
    return _Projections(*fused.linears(x, layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a))


def _project_qwen3_next(layer: Any, x: Tensor) -> _Projections:
    mixed = fused.linears(x, layer.in_proj_qkvz, layer.in_proj_ba)
    query, key, value, gate, beta, decay = layer.fix_query_key_value_ordering(*mixed)
    return _Projections(torch.cat([each.flatten(2) for each in (query, key, value)], -1), gate, beta, decay)


def _project_olmo(layer: Any, x: Tensor) -> _Projections:
    *mixed, gate, beta, decay = fused.linears(
        x, layer.q_proj, layer.k_proj, layer.v_proj, layer.g_proj, layer.b_proj, layer.a_proj
    )
    return _Projections(torch.cat(mixed, -1), gate, beta, decay)


class _Form(NamedTuple):
    """How a family names and lays out the layer's children."""

    inputs: set[str]
    project: Callable[[Any, Tensor], _Projections]
    norm: str = "norm"
    output: str = "out_proj"


_FORMS = {
    "qwen3_5": _Form({"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}, _project_qwen3_5),
    "qwen3_next": _Form({"in_proj_qkvz", "in_proj_ba"}, _project_qwen3_next),
    "olmo": _Form({"q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj"}, _project_olmo, "o_norm", "o_proj"),
}


def _form(module: Any) -> str | None:
    if not type(module).__name__.endswith("GatedDeltaNet"):
        return None
    children = {name for name, _ in module.named_children()} - {"act"}
    parameters = {name for name, _ in module.named_parameters(recurse=False)}
    if parameters != {"A_log", "dt_bias"} or not all(hasattr(module, size) for size in _SIZES):
        return None
    for name, form in _FORMS.items():
        if children == {*form.inputs, "conv1d", form.norm, form.output}:
            is_usual = module.conv1d.bias is None and getattr(module, "activation", None) in ("silu", "swish")
            return name if is_usual else None
    return None


def is_gated_delta_net(module: nn.Module) -> bool:
    """Whether a module is a gated delta-rule layer of a form that `install` knows."""
    return _form(module) is not None


def install(model: nn.Module) -> None:
    """Makes the model's gated delta-rule layers take the `packing` keyword."""
    for module in model.modules():
        form = _form(module)
        if form is not None and "forward" not in vars(module):
            # A method would be pickled as the library's own, which lets a sequence see the one before it.
            vars(module)["forward"] = functools.partial(_forward, module, form)


def verify(model: nn.Module, logits: trials.Logits, rows: Tensor, dtype: torch.dtype) -> bool:
    """Whether the layers give the library's logits. If not they get its `forward` back, and fail packing's trial."""
    layers = [module for module in model.modules() if getattr(vars(module).get("forward"), "func", None) is _forward]
    if not layers:
        return True
    ours = logits({"tokens": rows}).float()
    forwards = [vars(layer).pop("forward") for layer in layers]
    is_same = True
    try:
        with without_advice():
            is_same = not trials.differ(ours, logits({"tokens": rows}).float(), dtype)
    finally:
        if is_same:  # Also after an error, since a trial that fails on the CPU is repeated on the GPU.
            for layer, forward in zip(layers, forwards, strict=True):
                vars(layer)["forward"] = forward
    return is_same


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Hides the library's warning that its own convolution and delta rule are slow, since training uses neither."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")

    def is_wanted(record: logging.LogRecord) -> bool:
        return "falling back to its reference" not in record.getMessage()

    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def _forward(layer: Any, form: str, /, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    packing: Packing | None = options.get("packing")
    if args or any(options.get(name) is not None for name in _CACHES_AND_MASKS):
        if packing is not None:
            raise RuntimeError("A gated delta-rule layer cannot take packed sequences with a cache or a mask.")
        return type(layer).forward(layer, hidden_states, *args, **options)
    groups: Groups | None = getattr(layer, "token_ranks", None)
    if packing is None and groups is None and not fused.is_on():
        return type(layer).forward(layer, hidden_states, **options)

    projected = _FORMS[form].project(layer, hidden_states)
    wide = torch.promote_types(projected.decay.dtype, torch.float32)
    log_decay = -layer.A_log.to(wide).exp() * F.softplus(projected.decay.to(wide) + layer.dt_bias)
    log_beta = F.logsigmoid(projected.beta.to(wide))
    if getattr(layer, "allow_neg_eigval", False):
        log_beta = log_beta + math.log(2)

    # Compiled, it would start anew for each set of lengths.
    mix = _mix if groups is None else functools.partial(_mix_own_heads, groups)
    mixed = uncompiled(mix)(layer, projected.query_key_value, layer.conv1d.weight, log_decay, log_beta, packing)
    normed = getattr(layer, _FORMS[form].norm)(mixed, projected.gate.reshape(mixed.shape))
    return getattr(layer, _FORMS[form].output)(normed.view(*hidden_states.shape[:-1], -1))


def _mix(
    layer: Any, query_key_value: Tensor, taps: Tensor, log_decay: Tensor, log_beta: Tensor, packing: Packing | None
) -> Tensor:
    """The part of the layer that mixes tokens, on all its heads or a share. It returns [tokens x heads, head_dim]."""
    rows, length, width = query_key_value.shape
    lengths: Sequence[int] = [length] * rows if packing is None else packing.lengths
    convolved = short_conv(query_key_value.flatten(0, 1), taps.squeeze(1), lengths)
    widths = _widths(layer)
    query, key, value = convolved.split([each * width // sum(widths) for each in widths], -1)
    query = query.unflatten(-1, (-1, layer.head_k_dim))
    key = key.unflatten(-1, (-1, layer.head_k_dim))
    value = value.unflatten(-1, (-1, layer.head_v_dim))
    return gated_delta_rule(query, key, value, log_decay.flatten(0, 1), log_beta.flatten(0, 1), lengths).flatten(0, 1)


def _widths(layer: Any) -> list[int]:
    """Those of the queries, the keys and the values."""
    return [layer.key_dim, layer.key_dim, layer.value_dim]


def key_heads(layer: Any) -> int:
    return int(layer.key_dim // layer.head_k_dim)


def _mix_own_heads(
    groups: Groups,
    layer: Any,
    query_key_value: Tensor,
    taps: Tensor,
    log_decay: Tensor,
    log_beta: Tensor,
    packing: Packing | None,
) -> Tensor:
    """`_mix` where ranks split the rows. As around attention, they trade their tokens for a share of the heads."""
    if not groups.is_sliced:
        return _mix(layer, query_key_value, taps, log_decay, log_beta, packing)
    group = groups.tokens

    def by_rank(x: Tensor, dim: int) -> Tensor:
        """Puts each rank's queries, keys and values side by side."""
        parts = [torch.unflatten(part, dim, (group.size, -1)) for part in torch.split(x, _widths(layer), dim)]
        return torch.cat(parts, dim + 1).flatten(dim, dim + 1)

    query_key_value, log_decay, log_beta = (
        exchanges.trade(group, x, scattered=2, gathered=1) for x in (by_rank(query_key_value, 2), log_decay, log_beta)
    )
    mixed = _mix(layer, query_key_value, exchanges.own_part(group, 0, by_rank(taps, 0)), log_decay, log_beta, packing)
    return exchanges.trade(group, mixed.reshape(*log_decay.shape, -1), scattered=1, gathered=2).flatten(0, 2)
