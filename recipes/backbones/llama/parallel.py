"""Context and tensor parallelism in gacc's own Llama."""

from torch import nn

from gacc.launcher.parallel.context import Ulysses
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.parallel.tensor import linears, vocabulary
from gacc.launcher.task import Divisible
from gacc.recipes.backbones.llama.model import Attention, Llama, Mlp
from gacc.recipes.backbones.sliced import kept_whole


def divisible(model: Llama) -> Divisible:
    shape = model.shape
    heads = {"attention heads": shape.heads}
    widths = heads | {"key-value heads": shape.kv_heads, "features of the feed-forward": shape.ffn}
    return Divisible(heads, widths, "the model has no experts. Leave the key out")


def install(model: Llama, groups: Groups, splits_vocabulary: bool) -> list[str]:
    """Returns notes for the summary."""
    attention = [module for module in model.modules() if isinstance(module, Attention)]
    feed_forwards = [module for module in model.modules() if isinstance(module, Mlp)]
    unsplit: list[nn.Module] = []
    has_split_heads = False
    if groups.tensor.size > 1:
        has_split_heads = _split([(x, [x.q_proj, x.k_proj, x.v_proj], x.o_proj) for x in attention], groups)
        if not has_split_heads:
            unsplit += attention
        if not _split([(x, [x.gate_proj, x.up_proj], x.down_proj) for x in feed_forwards], groups):
            unsplit += feed_forwards
        if splits_vocabulary:
            vocabulary.split(model.model.embed_tokens, model.lm_head, groups)
    model.ulysses = Ulysses(groups, has_split_heads)
    for module in attention:
        module.ulysses = model.ulysses
    return kept_whole(unsplit)


def _split(regions: list[tuple[nn.Module, list[nn.Linear], nn.Linear]], groups: Groups) -> bool:
    """Splits all the regions, or none. Returns which."""
    for _, first, last in regions:
        if not (
            linears.can_split(last, "inputs", groups) and all(linears.can_split(x, "outputs", groups) for x in first)
        ):
            return False
    for module, first, last in regions:
        linears.split_region(module, first, last, groups)
    return True
