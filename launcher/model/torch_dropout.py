"""Keying the dropout of a model that calls torch's own functions, with no change to its code.

A function mode sees the calls, on this thread and for one forward. Nothing in torch is replaced.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.launcher.model import dropout
from gacc.ops import direct, fused
from gacc.ops.unwatched import SkippableMode


class KeyedDropout(SkippableMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keyed = _KEYED.get(func)
        result = None if keyed is None else keyed(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {})) if result is None else result


# Each function below has the arguments of torch's, and returns None to leave the call to that.


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    if (forward := dropout.current) is None or not (0 < p < 1 and input.numel()):
        return None
    is_plain = direct.is_dense(input) and input.is_floating_point() and not isinstance(input, nn.Parameter)
    if is_plain and input.dim() and not torch.compiler.is_compiling():
        forward.sites.observe(input.shape, len(forward.seeds))
    if not training:
        return None
    x = input.unsqueeze(-1) if input.dim() == 1 else input
    if not (is_plain and x.dim() and x.device == forward.seeds.device and (mask := forward.mask(x.shape, p))):
        forward.leave_to_torch()
        return None
    dropped = fused.dropout(x, mask)
    dropped = dropped.squeeze(-1) if input.dim() == 1 else dropped
    return input.copy_(dropped) if inplace else dropped


def _torch_dropout(input: Tensor, p: float, train: bool) -> Tensor | None:
    return _dropout(input, p, train)


def _channels(dims: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """Drops whole channels of a tensor [batch, channels, ...] that has `dims` dimensions."""
    if input.dim() != dims:
        _unkeyed(input, p, training)
        return None
    if (factors := _dropout(input.new_ones(input.shape[:2]), p, training)) is None:
        return None
    factors = factors.view(*factors.shape, *[1] * (dims - 2))
    return input.mul_(factors) if inplace else input * factors


def _unkeyed(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> None:
    if dropout.current is not None and training and 0 < p < 1:
        dropout.current.leave_to_torch()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not dropout_p:
        return None
    if not all(map(direct.is_dense, (query, key))) or query.dim() < 3 or type(attn_mask) not in (Tensor, type(None)):
        _unkeyed(query, dropout_p, True)
        return None
    batch = query.shape[:-2] if enable_gqa else torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    mask = dropout.attention_mask((*batch, query.size(-2), key.size(-2)), dropout_p)
    return None if mask is None else fused.dropout_attention(query, key, value, attn_mask, mask, is_causal, scale)


def _multi_head(*args: Any, **kwargs: Any) -> Any:
    """Runs a copy of `nn.MultiheadAttention`'s function in this mode, which would see only the one outer call."""
    heads, rate, original = args[4], args[10], F.multi_head_attention_forward
    if (forward := dropout.current) is None or not (rate and kwargs["training"]):
        return None
    if forward.sites.fused_attention and not kwargs["need_weights"]:
        return None
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_multi_head)(*args, **kwargs)

    def drop(weights: Tensor, p: float) -> Tensor:
        return F.dropout(weights.unflatten(0, (-1, heads)), p).flatten(0, 1)

    scope = vars(F) | {"has_torch_function": lambda _: False, "dropout": drop}
    with KeyedDropout():
        return types.FunctionType(original.__code__, scope, argdefs=original.__defaults__)(*args, **kwargs)


def _recurrent(*args: Any, **_: Any) -> None:
    """Notes the dropout between the layers of an RNN, which happens inside one call."""
    if rate := next((each for each in args if type(each) is float), 0.0):
        _unkeyed(args[0], rate, args[args.index(rate, 4) + 1])


_KEYED: dict[Any, Callable[..., Any]] = {
    F.dropout: _dropout,
    torch.dropout: _torch_dropout,
    F.dropout1d: functools.partial(_channels, 3),
    F.dropout2d: functools.partial(_channels, 4),
    F.dropout3d: functools.partial(_channels, 5),
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head,
    **dict.fromkeys((F.alpha_dropout, F.feature_alpha_dropout), _unkeyed),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent),
}
