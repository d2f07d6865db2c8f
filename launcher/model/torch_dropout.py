"""Keying the dropout of a model that calls torch's own functions, with no change to its code.

A function mode sees the calls, on this thread and for one forward. Nothing in torch is replaced.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.launcher.model import dropout
from gacc.ops import direct, fused
from gacc.ops.torch_private import allow_side_effects
from gacc.ops.unwatched import SkippableMode


class KeyedDropout(SkippableMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if torch.compiler.is_compiling() and func is torch.ops.higher_order.tag_activation_checkpoint:
            return _compiled_checkpoint(func, *args, **kwargs)
        keyed = _KEYED.get(func)
        if keyed is not None:
            result = keyed(*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


def _compiled_checkpoint(checkpoint: Any, body: Any, *args: Any, **kwargs: Any) -> Any:
    """Traces a checkpoint's body in this mode. Only its graph runs again in backward, so it may count its sites."""

    def watched(*args: Any, **kwargs: Any) -> Any:
        with KeyedDropout():
            return body(*args, **kwargs)

    def keyed_body(*args: Any, **kwargs: Any) -> Any:
        return allow_side_effects(watched, *args, **kwargs)

    forward = dropout.current
    if forward is None:
        return checkpoint(body, *args, **kwargs)
    forward.follow_checkpoints()
    before = forward.in_compiled_checkpoint
    forward.in_compiled_checkpoint = True
    result = checkpoint(keyed_body, *args, **kwargs)
    forward.in_compiled_checkpoint = before
    return result


# Each function below has the arguments of torch's, and returns None to leave the call to that.


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    forward = dropout.current
    if forward is None:
        return None
    rate = float(p)
    if not (0 < rate < 1 and input.numel()):
        return None
    is_plain = direct.is_dense(input) and input.is_floating_point() and not isinstance(input, nn.Parameter)
    has_rows = is_plain and input.dim() > 0
    if has_rows and not torch.compiler.is_compiling() and forward.sites.observer is not None:
        forward.sites.observer(input.shape, len(forward.seeds))
    if not training:
        return None

    x = input.unsqueeze(-1) if input.dim() == 1 else input
    mask = None
    if has_rows and x.device == forward.seeds.device:
        mask = forward.mask(x.shape, rate)
    if mask is None:
        forward.leave_to_torch()
        return None
    dropped = fused.dropout(x, mask)
    if input.dim() == 1:
        dropped = dropped.squeeze(-1)
    if inplace:
        return input.copy_(dropped)
    if not input.is_contiguous():  # Torch's result has the strides of its input.
        return torch.empty_like(input).copy_(dropped)
    return dropped


def _torch_dropout(input: Tensor, p: float, train: bool) -> Tensor | None:
    return _dropout(input, p, train)


def _channels(dims: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """Drops whole channels of a tensor [batch, channels, ...] that has `dims` dimensions."""
    if input.dim() != dims:
        _unkeyed(input, p, training)
        return None
    factors = _dropout(input.new_ones(input.shape[:2]), p, training)
    if factors is None:
        return None
    factors = factors.view(*factors.shape, *[1] * (dims - 2))
    return input.mul_(factors) if inplace else input * factors


def _unkeyed(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> None:
    """Notes a dropout that cannot be keyed, if it drops anything."""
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
    is_plain = attn_mask is None or type(attn_mask) is Tensor or isinstance(attn_mask, nn.Parameter)
    if not (is_plain and direct.is_dense(query) and direct.is_dense(key) and query.dim() > 2):
        _unkeyed(query, dropout_p, True)
        return None
    batch = query.shape[:-2] if enable_gqa else torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    mask = dropout.attention_mask((*batch, query.size(-2), key.size(-2)), float(dropout_p))
    if mask is None:
        return None
    return fused.dropout_attention(query, key, value, attn_mask, mask, is_causal, scale)


def _head_weights(weights: Tensor, p: float) -> Tensor:
    """Drops attention weights [samples x heads, queries, keys]."""
    assert dropout.current is not None
    by_sample = weights.unflatten(0, (len(dropout.current.seeds), -1))
    dropped = _dropout(by_sample, p)
    return F.dropout(weights, p) if dropped is None else dropped.flatten(0, 1)


def _heads(*args: Any) -> Tensor:
    keyed = _attention(*args)
    return F.scaled_dot_product_attention(*args) if keyed is None else keyed


_MULTI_HEAD = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False, "dropout": _head_weights, "scaled_dot_product_attention": _heads},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
"""`nn.MultiheadAttention`'s function, with its two calls that drop replaced by keyed ones.

A mode sees that function as one call, and none of the calls inside it. Running torch's own code under other globals
keeps its results in every version, which a second implementation here would not.
"""


def _multi_head(*args: Any, **kwargs: Any) -> Any:
    query = args[0]
    rate = args[10]
    forward = dropout.current
    if forward is None or not (rate and kwargs["training"]):
        return None
    if kwargs["need_weights"] and query.shape[1:-1] != forward.seeds.shape:
        forward.leave_to_torch()
        return None
    return _MULTI_HEAD(*args, **kwargs)


def _recurrent(*args: Any, **_: Any) -> None:
    """Notes the dropout between the layers of an RNN, which happens inside one call."""
    # The rate is the only float, and the flag for training follows it. A packed sequence moves both by one place.
    for place, argument in enumerate(args):
        if type(argument) is float:
            _unkeyed(args[0], argument, training=args[place + 1])
            return


def _per_sample(shape: Sequence[int], generator: object) -> Tensor | None:
    """Uniform numbers of a shape such as [samples, 1, 1], which is how drop-path draws. None for any other draw."""
    forward = dropout.current
    if forward is None or generator is not None or len(shape) < 2 or any(size != 1 for size in shape[1:]):
        return None
    found = forward.uniform(shape)
    if found is None and len(shape) > 2:
        forward.leave_to_torch()
    return found


def _rand(*size: Any, generator: object = None, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor | None:
    shape = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    if rest:
        return None
    found = _per_sample(shape, generator)
    if found is None:
        return None
    out = torch.empty(found.shape, dtype=dtype, device=device)
    steps = 2 / torch.finfo(out.dtype).eps  # Rounding to a narrow dtype could give 1.
    return out.copy_((found * steps).floor() / steps)


def _bernoulli_(self: Tensor, p: Any = 0.5, *, generator: object = None) -> Tensor | None:
    found = _per_sample(self.shape, generator)
    return None if found is None else self.copy_(found.to(self.device) < p)


def _bernoulli(input: Tensor, p: Any = None, *, generator: object = None, **rest: Any) -> Tensor | None:
    if rest:
        return None
    probability = input if p is None else p
    return _bernoulli_(torch.empty_like(input), probability, generator=generator)


_KEYED: dict[Any, Callable[..., Any]] = {
    F.dropout: _dropout,
    torch.dropout: _torch_dropout,
    F.dropout1d: functools.partial(_channels, 3),
    F.dropout2d: functools.partial(_channels, 4),
    F.dropout3d: functools.partial(_channels, 5),
    torch.rand: _rand,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _bernoulli_,
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head,
    F.alpha_dropout: _unkeyed,
    F.feature_alpha_dropout: _unkeyed,
    torch.lstm: _recurrent,
    torch.gru: _recurrent,
    torch.rnn_tanh: _recurrent,
    torch.rnn_relu: _recurrent,
}
