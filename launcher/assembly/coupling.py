"""Whether a task's result depends on how its samples are divided into micro-batches."""

import math
from typing import Any

from gacc.launcher.model import batch_norm, dropout
from gacc.launcher.model.root import Root
from gacc.launcher.task.abilities import HasExperts, supports, traits
from gacc.launcher.task.inheritance import overrides


def why_split_matters(root: Root) -> str | None:
    """Why other micro-batches would give another result, or None. Dropout shows itself only once a forward has run."""
    if batch_norm.in_use(root.model):
        return "the model has BatchNorm"
    configs = [vars(module).get("config") for module in root.model.modules()]
    may_balance = any(getattr(config, "output_router_logits", None) is True for config in configs)
    if may_balance and (not supports(root.task, HasExperts) or overrides(root.task, "loss")):
        return "the task's own loss may take the experts' balancing loss over each micro-batch"
    seq_len = getattr(getattr(root.task, "data", None), "seq_len", None)
    if any(_stretches_positions(config, seq_len if isinstance(seq_len, int) else math.inf) for config in configs):
        return "transformers scales the rotary positions by each micro-batch's longest sequence"
    if root.sites is None:
        if not traits(root.task).keyed_dropout and dropout.has_rates(root.model):
            return "the task has keyed_dropout = False"
        return None
    if root.sites.unkeyed:
        return f"the dropout in {next(iter(root.sites.unkeyed))} is not keyed"
    if root.sites.has_fused_masks:
        return "attention's fused kernel draws its own dropout masks, unless deterministic=true"
    return None


def _stretches_positions(config: Any, longest: float) -> bool:
    """Whether a `transformers` config has rotary tables that change once a sequence of up to `longest` is too long."""
    rope = getattr(config, "rope_parameters", None)
    if not isinstance(rope, dict):
        return False
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    for each in by_layer_type or [rope]:
        if each.get("rope_type") == "dynamic" and longest > config.max_position_embeddings:
            return True
        if each.get("rope_type") == "longrope" and longest > each.get("original_max_position_embeddings", 0):
            return True
    return False
