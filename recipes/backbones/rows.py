"""Taking some tokens' rows out of a batch of hidden states, and putting them back."""

from torch import Tensor

from gacc.launcher.model import dropout


def pick(hidden: Tensor, indices: Tensor | None) -> Tensor:
    """The rows of `hidden` [batch, length, width] at `indices`; all of them for None.

    `indices` is [batch, k], or [k] to count through the whole batch.
    """
    if indices is None:
        return hidden
    if indices.dim() == 1:
        dropout.pick(hidden.shape[:2], indices)
        return hidden.flatten(0, 1).index_select(0, indices)
    return hidden.gather(1, indices.unsqueeze(-1).expand(-1, -1, hidden.size(-1)))


def padded(rows: Tensor, mask: Tensor | None, non_pad_indices: Tensor | None) -> Tensor:
    """`rows` [1, tokens, width] at their places in the shape of `mask`, among zeros. With no indices, as they are."""
    if mask is None or non_pad_indices is None:
        return rows
    table = rows.new_zeros(mask.numel(), rows.size(-1))
    table.index_copy_(0, non_pad_indices, rows.squeeze(0))
    return table.view(*mask.shape, -1)
