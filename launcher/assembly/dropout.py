"""Choosing how a model's dropout is keyed."""

import contextlib
from collections.abc import Sequence

import torch
from torch import nn

from gacc.launcher.engine.interface import Setup
from gacc.launcher.model import dropout, frozen_teacher
from gacc.launcher.model.torch_dropout import KeyedDropout
from gacc.launcher.task.abilities import traits


def _has_rates(model: nn.Module) -> bool:
    with frozen_teacher.left_out(model):
        return dropout.has_rates(model)


def make_sites(
    task: object, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, fused_attention: bool
) -> dropout.Sites | None:
    """The model's dropout sites. None if the task wants torch's masks, or if nothing in it can draw one."""
    task_traits = traits(task)
    if task_traits.trains_in_eval_mode or not task_traits.keyed_dropout:
        return None
    if task_traits.loss_draws_nothing and not _has_rates(model):
        return None
    watch = contextlib.nullcontext if task_traits.keys_own_dropout else KeyedDropout
    return dropout.Sites(model, blocks, device, fused_attention, watch)


def add_sites(whole: Setup, device: str) -> dict[str, str]:
    """Gives the root module its sites, for a run on that type of device. Returns the summary's line on them."""
    root = whole.root
    fused_attention = device == "cuda" and not whole.config.deterministic
    root.sites = make_sites(root.task, root.model, whole.blocks, root.device, fused_attention)
    if not _has_rates(root.model):
        return {}
    if traits(root.task).trains_in_eval_mode:
        return {"dropout": "off"}
    if root.sites is None:
        return {"dropout": "torch's, which changes with the layout, since the task has keyed_dropout = False"}
    line = "masks keyed by the sample"
    if fused_attention:
        root.sites.has_fused_masks = whole.config.compile  # Compiled attention does not say when it draws.
        line += "; attention's fused kernel draws its own, which change with the layout, unless deterministic=true"
    return {"dropout": line}
