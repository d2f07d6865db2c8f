"""Causal grouped-query attention that never copies a key or a value for each of its queries' heads."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gacc.ops.direct import compute_dtype
from gacc.recipes.llama.shape import Shape


class Context(NamedTuple):
    """Where a batch's tokens stand and which may see each other. A forward makes one, which all its blocks share."""

    cos: Tensor
    sin: Tensor
    band: Tensor | None
    """The additive mask [window, 2 x window] from a run of queries to the keys of the run before it and its own.

    None where no window is shorter than the rows.
    """

    @classmethod
    def of(cls, hidden: Tensor, shape: Shape) -> "Context":
        """The context of `hidden` [batch, length, width], in which each row is one sequence."""
        length, window, band = hidden.size(1), shape.window, None
        if window is not None and window < length and any(shape.sliding):
            seen = hidden.new_ones(window, 2 * window, dtype=torch.bool).triu_(1).tril_(window)
            band = torch.full_like(seen, -torch.inf, dtype=compute_dtype(hidden)).masked_fill_(seen, 0)
        return cls(*shape.rope.table(torch.arange(length, device=hidden.device), shape.head_dim), band)


def attend(query: Tensor, key: Tensor, value: Tensor, context: Context, slides: bool, dropout: float) -> Tensor:
    """Attention over tensors [batch, length, heads, head_dim], where keys and values may have fewer heads.

    A sliding layer goes a window of queries at a time, so its cost is linear in the length.
    """
    if not slides or context.band is None:
        return _grouped(query, key, value, None, dropout)
    window = len(context.band)
    queries, keys, values = (x.split(window, 1) for x in (query, key, value))
    runs = [_grouped(queries[0], keys[0], values[0], None, dropout)]
    for index, run in enumerate(queries[1:]):
        span, mask = slice(index * window, (index + 2) * window), context.band[: run.size(1), : window + run.size(1)]
        runs.append(_grouped(run, key[:, span], value[:, span], mask, dropout))
    return torch.cat(runs, 1)


def _grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    causal = mask is None
    if query.size(1) == key.size(1) or _has_grouped_kernel(query, key, value, mask, dropout):
        grouped = query.size(1) != key.size(1)
        out = F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, enable_gqa=grouped)
        return out.transpose(1, 2)
    members = query.unflatten(1, (key.size(1), -1)).unbind(2)
    outs = [F.scaled_dot_product_attention(member, key, value, mask, dropout, causal) for member in members]
    return torch.stack([out.transpose(1, 2) for out in outs], 3).flatten(2, 3)


def _has_grouped_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """Whether a fused kernel is sure to take unequal numbers of heads.

    On a GPU only flash attention is, and it takes neither a mask nor fp32. Torch would fall back to its unfused
    path, which repeats the keys and keeps every score.
    """
    if not query.is_cuda:
        return True
    call = torch.backends.cuda.SDPAParams(query, key, value, mask, dropout, mask is None, True)
    return torch.backends.cuda.can_use_flash_attention(call)
