"""Which token rows a LoRA run trains. It imports no torch, since a checkpoint's manifest holds one."""

from pydantic import BaseModel


class TokenRows(BaseModel):
    """A run decides them once, and its checkpoints keep them."""

    ids: list[int]
    lr_scales: dict[str, float]
    """By the name of each table that has such rows, the factor on their learning rate."""
