"""Trial forwards of a few tokens through a `transformers` model, to check what its type does not promise."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

TOKENS = 8
_EXPERTS = re.compile("expert|moe|router")

Logits = Callable[[dict[str, Tensor]], Tensor]


@contextlib.contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        if hasattr(model.base_model, "set_attention_type"):  # BigBird gives up sparse attention at a short row.
            model.base_model.set_attention_type(model.config.attention_type)
        model.train()


@contextlib.contextmanager
def statistics_restored(model: nn.Module) -> Iterator[None]:
    """Undoes what a forward in training mode does to a model's running statistics."""
    kept = []
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dim() < 2:
                kept.append((module, name, buffer, buffer.clone()))
    yield
    for module, name, buffer, values in kept:
        if not torch.equal(buffer, values):
            buffer.copy_(values)
        setattr(module, name, buffer)


def sees_later_tokens(logits: Logits, rows: Tensor, rounding: float = 0.0) -> bool:
    """Whether a position's logits depend on the tokens after it. `rows` holds two different rows of ids.

    `rounding` is the share of a logit's change that may come from rounding alone, beyond that of fp32.
    """
    half = rows.size(1) // 2
    if half == 0:
        return False
    other_end = torch.cat([rows[0, :half], rows[1, half:]])
    before = logits({"tokens": rows[:1]})[0]
    after = logits({"tokens": other_end[None]})[0]
    change = (before.float() - after.float()).nan_to_num().norm(dim=-1)
    return bool(change[:half].mean() > max(1e-4, rounding) * change[half:].mean())


def sees_length(logits: Logits, rows: Tensor, dtype: torch.dtype) -> bool:
    """Whether a position's logits depend on how many tokens follow it, so that padding would change them."""
    half = (rows.size(1) + 1) // 2
    short = logits({"tokens": rows[:, :half]})[:, :half].float()
    whole = logits({"tokens": rows})[:, :half].float()
    return differ(short, whole, dtype)


def differ(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of logits are further apart than rounding in `dtype` explains."""
    return bool((logits - expected).norm() > max(1e-4, 16 * torch.finfo(dtype).eps) * expected.norm())


def rounding(model: nn.Module, dtype: torch.dtype) -> float:
    """How much later tokens may move a causal model's earlier logits in `dtype`, as a share of the later ones' change.

    They change the batches that experts get, which then round differently. Other layers repeat their results exactly.
    """
    has_experts = any(_EXPERTS.search(name) for name, _ in model.named_parameters())
    return 16 * torch.finfo(dtype).eps if has_experts else 0.0


def unpadded(rows: Tensor) -> int:
    """The number of tokens in each row that `reads_padding` leaves unpadded."""
    return rows.size(1) // 2 + 1


def reads_padding(logits: Logits, rows: Tensor, pad_id: int, dtype: torch.dtype) -> bool:
    """Whether padding moves a classifier's logits by a noticeable share of what other text does."""
    length = unpadded(rows)
    if dtype != torch.float32:  # Rounding is judged by the logits' size, and two logits may both be near 0 by chance.
        rows = torch.cat([rows.roll(shift, 1) for shift in range(4)])
    mask = torch.arange(rows.size(1)).expand_as(rows) < length
    padded = logits({"tokens": rows.masked_fill(~mask, pad_id), "mask": mask})
    cut = [{"tokens": rows[[row], :length], "mask": mask[[row], :length]} for row in range(len(rows))]
    alone = torch.cat([logits(batch) for batch in cut])
    if dtype != torch.float32:
        return differ(padded.float(), alone.float(), dtype)
    noise = 2e-6 * alone.abs().max() + 1e-3 * (alone[0] - alone[1]).abs().max()
    return bool((padded - alone).abs().max() > noise)
