"""Grouped products: the rows that go to one expert are multiplied by that expert's matrix in a stack.

An assignment is one of a token's choices of an expert. The assignments are sorted by expert, so each expert has one
range of rows, of any length. No token is dropped, and so a token's result does not depend on the other tokens.

`F.grouped_mm` has one launch and no host sync only in bf16, on compute capability 9 and 10, for rows of a multiple of
16 bytes and fewer than 1024 experts. Elsewhere it is a loop over the experts. It cannot add to a tensor, nor give fp32
from bf16. So the reference calls it only where it is one launch, and else has a loop of its own, which gathers and sums
one expert at a time.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gacc.ops.sinks import add_product
from gacc.ops.torch_private import FakeTensor


class Routing(NamedTuple):
    """The assignments of some tokens, sorted by expert."""

    order: Tensor
    """The place of each among the tokens' choices, which are [tokens, top_k]."""
    tokens: Tensor
    """The token of each."""
    experts: Tensor
    """The expert of each."""
    ends: Tensor
    """Where each expert's assignments end, in int32."""
    top_k: int

    @classmethod
    def of(cls, choices: Tensor, expert_count: int) -> "Routing":
        """Sorts the experts that tokens chose, [tokens, top_k]. The host does not wait for the device."""
        top_k = choices.size(1)
        experts, order = choices.flatten().sort(stable=True)
        every_expert = torch.arange(expert_count, dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
        return cls(order, order // top_k, experts, ends, top_k)

    @property
    def token_count(self) -> int:
        return len(self.order) // self.top_k

    def is_idle(self) -> Tensor:
        """Whether each expert has no assignment."""
        return self.ends.diff(prepend=self.ends.new_zeros(1)) == 0

    def ranges(self) -> Iterator[tuple[int, slice]]:
        """Each expert with its assignments, which the host waits for.

        Fake tensors have no values. They get one expert with an even share, since each would take the same memory.
        """
        if isinstance(self.ends, FakeTensor):
            yield 0, slice(0, len(self.order) // len(self.ends))
            return
        start = 0
        for expert, end in enumerate(self.ends.tolist()):
            yield expert, slice(start, end)
            start = end

    def summed(self, rows: Tensor) -> Tensor:
        """Each token's sum of the rows of its assignments."""
        by_choice = torch.empty_like(rows).index_copy_(0, self.order, rows)
        return by_choice.view(-1, self.top_k, rows.size(1)).sum(1, dtype=rows.dtype)


class Rows(NamedTuple):
    """A matrix that has a row for each assignment."""

    values: Tensor
    by_token: bool = False
    """Whether `values` holds only a row for each token, which that token's assignments share."""

    def gathered(self, routing: Routing, part: slice = slice(None)) -> Tensor:
        return self.values.index_select(0, routing.tokens[part]) if self.by_token else self.values[part]


class Term(NamedTuple):
    """The product of each row with its expert's matrix."""

    rows: Rows
    stack: Tensor
    """[experts, inputs, outputs]: a contiguous tensor, or the `mT` of one."""


class Passes(NamedTuple):
    multiply: Callable[[Sequence[Term], Routing, bool], Tensor]
    """The sum of one or two terms: a row for each assignment, or with True each token's sum of those."""
    add_gradient: Callable[[Tensor, bool, Rows, Rows, Routing], None]
    """Takes `out`, `fresh`, `a` and `b`, and adds each expert's `a.T @ b` to `out`. A fresh `out` is overwritten."""


def _multiply(terms: Sequence[Term], routing: Routing, sums: bool) -> Tensor:
    if all(_is_one_launch(rows.values, stack, routing) for rows, stack in terms):
        products = (F.grouped_mm(rows.gathered(routing), stack, offs=routing.ends) for rows, stack in terms)
        total = functools.reduce(Tensor.add_, products)
        return routing.summed(total) if sums else total

    like = terms[0].stack
    if not sums:
        out = like.new_empty(len(routing.order), like.size(2))
        for expert, part in routing.ranges():
            _multiply_for(expert, part, terms, routing, out[part])
        return out
    total = like.new_zeros(routing.token_count, like.size(2), dtype=torch.promote_types(like.dtype, torch.float32))
    for expert, part in routing.ranges():
        product = _multiply_for(expert, part, terms, routing, like.new_empty(part.stop - part.start, like.size(2)))
        total.index_add_(0, routing.tokens[part], product.to(total.dtype))
    return total.to(like.dtype)


def _multiply_for(expert: int, part: slice, terms: Sequence[Term], routing: Routing, out: Tensor) -> Tensor:
    for index, (rows, stack) in enumerate(terms):
        out.addmm_(rows.gathered(routing, part), stack[expert], beta=min(index, 1))
    return out


def _add_gradient(out: Tensor, fresh: bool, a: Rows, b: Rows, routing: Routing) -> None:
    if _is_one_launch(a.values, b.values, routing):
        gradient = F.grouped_mm(a.gathered(routing).t(), b.gathered(routing), offs=routing.ends)
        gradient.masked_fill_(routing.is_idle()[:, None, None], 0)  # Not every kernel of torch's writes an empty group.
        if fresh:
            out.copy_(gradient)
        else:
            out.add_(gradient)
        return
    for expert, part in routing.ranges():
        if part.stop > part.start:
            add_product(out[expert], fresh, a.gathered(routing, part).t(), b.gathered(routing, part))
        elif fresh:
            out[expert].zero_()


REFERENCE = Passes(_multiply, _add_gradient)


def plain(rows: Tensor, stack: Tensor, routing: Routing) -> Tensor:
    """The product of each assignment's row with its expert's matrix, in ops that autograd differentiates."""
    if _is_one_launch(rows, stack, routing):
        if stack.requires_grad:  # Not every kernel of torch's writes the gradient of an empty group.
            stack = torch.where(routing.is_idle()[:, None, None], 0, stack)
        return F.grouped_mm(rows, stack, offs=routing.ends)
    if isinstance(rows, FakeTensor):
        return rows @ stack[0]
    parts = rows.split([part.stop - part.start for _, part in routing.ranges()])
    return torch.cat([part @ matrix for part, matrix in zip(parts, stack.unbind(), strict=True)])


def _is_one_launch(rows: Tensor, other: Tensor, routing: Routing) -> bool:
    """Whether `F.grouped_mm` has a kernel for a matrix of rows, and a stack or another such matrix."""
    if not (rows.is_cuda and rows.dtype == other.dtype == torch.bfloat16 and _has_grouped_kernel(rows.device)):
        return False
    sizes = rows.storage_offset(), other.storage_offset(), *rows.shape[1:], *other.shape[1:]
    return len(routing.ends) < 1024 and all(size % 8 == 0 for size in sizes)


@functools.cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
