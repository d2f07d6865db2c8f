"""Whether a task's result depends on how its samples are divided into micro-batches."""

from gacc.launcher.model import batch_norm, dropout
from gacc.launcher.model.root import Root
from gacc.launcher.task.abilities import traits


def why_split_matters(root: Root) -> str | None:
    """Why other micro-batches would give another result, or None. Dropout shows itself only once a forward has run."""
    if batch_norm.in_use(root.model):
        return "the model has BatchNorm"
    configs = [vars(module).get("config") for module in root.model.modules()]
    if any(getattr(config, "output_router_logits", None) is True for config in configs):
        return "the experts' balancing loss is taken over each micro-batch"
    if root.sites is None:
        if not traits(root.task).keyed_dropout and dropout.has_rates(root.model):
            return "the task has keyed_dropout = False"
        return None
    if root.sites.unkeyed:
        return f"the dropout in {next(iter(root.sites.unkeyed))} is not keyed"
    if root.sites.has_fused_masks:
        return "attention's fused kernel draws its own dropout masks, unless deterministic=true"
    return None
