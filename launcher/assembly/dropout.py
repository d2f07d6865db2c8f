"""Choosing how a model's dropout is keyed."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gacc.launcher.engine.interface import Setup
from gacc.launcher.model import dropout
from gacc.launcher.model.torch_dropout import KeyedDropout
from gacc.launcher.task import is_shipped


def make_sites(
    task: Any, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, fused_attention: bool
) -> dropout.Sites | None:
    """The model's sites. None if a shipped task has no dropout, or a task sets `keyed_dropout = False`."""
    if getattr(task, "keyed_dropout", True) is False or (is_shipped(task) and not dropout.has_rates(model)):
        return None
    watch = contextlib.nullcontext if is_shipped(task) and is_shipped(model) else KeyedDropout
    return dropout.Sites(model, blocks, device, fused_attention, watch)


def add_sites(whole: Setup, device: str) -> dict[str, str]:
    """Gives the root module its sites, for a run on that kind of device. Returns the plan's line on them."""
    root, fused_attention = whole.root, device == "cuda" and not whole.config.deterministic
    root.sites = make_sites(root.task, root.model, whole.blocks, root.device, fused_attention)
    if not dropout.has_rates(root.model):
        return {}
    if root.sites is None:
        return {"dropout": "torch's, which changes with the layout, since the task has keyed_dropout = False"}
    attention = "; attention's fused kernel draws its own, which change with the layout, unless deterministic=true"
    return {"dropout": "masks keyed by the sample" + attention * fused_attention}
