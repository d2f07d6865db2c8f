"""Context and tensor parallelism in a causal `transformers` model, whose own forward runs on a slice of the tokens."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.launcher.parallel import context, exchanges
from gacc.launcher.parallel.context import Ulysses
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.parallel.tensor import linears, vocabulary
from gacc.launcher.task import Batch
from gacc.ops.token_rows import Head
from gacc.recipes.backbones.hf import delta_net, mixers, packing, tensor_plan
from gacc.recipes.backbones.hf.tensor_plan import Planned
from gacc.recipes.backbones.sliced import kept_whole

_SPLIT_HEADS = "has_split_heads"
"""Where a model says whether tensor parallelism splits its attention."""
ROPES_BY_LENGTH = ("dynamic", "longrope")
"""The kinds of rotary positions whose angles depend on the largest position."""


def heads(model: Any) -> dict[str, int]:
    """The heads that the ranks which split a row's tokens take a share of."""
    counts: dict[str, int] = {}
    for layer in packing.attention_layers(model):
        config = getattr(layer, "config", model.config.get_text_config())
        _add_count(counts, "attention heads", getattr(layer, "num_heads", None) or config.num_attention_heads)
    for mixer in filter(delta_net.is_gated_delta_net, mixers.find(model)):
        _add_count(counts, "key heads of linear attention", delta_net.key_heads(mixer))
    return counts or {"hidden features": model.get_input_embeddings().embedding_dim}


def widths(model: Any) -> dict[str, int]:
    """What the ranks along `tensor` take a share of. Empty if the model has no plan for that."""
    counts: dict[str, int] = {}
    for planned in _plan(model):
        for name, count in planned.widths():
            _add_count(counts, name, count)
    return heads(model) | counts if counts else {}


def _add_count(counts: dict[str, int], name: str, count: int) -> None:
    """Layers may differ, and then each count gets a name of its own."""
    counts[name if counts.get(name, count) == count else f"{name} in layers that have {count}"] = count


def _on_whole_rows(model: nn.Module) -> list[nn.Module]:
    return [mixer for mixer in mixers.find(model) if not delta_net.is_gated_delta_net(mixer)]


def _plan(model: nn.Module) -> list[Planned]:
    unsplit = set(nn.ModuleList(_on_whole_rows(model)).modules())
    return [planned for planned in tensor_plan.read(model) if planned.module not in unsplit]


def install(model: Any, groups: Groups, splits_vocabulary: bool) -> list[str]:
    """Splits a model that has gacc's attention. Returns notes for the summary."""
    notes = []
    on_whole_rows = _on_whole_rows(model)
    unsplit = set(nn.ModuleList(on_whole_rows).modules())
    attention = [layer for layer in packing.attention_layers(model) if layer not in unsplit]
    has_split_heads = False
    if groups.tensor.size > 1:
        plan = _plan(model)
        possible = [each for each in plan if all(linears.can_split(*pair, groups) for pair in each.layers.values())]
        notes += kept_whole(each.module for each in plan if each not in possible)
        has_split_heads = _split_layers(possible, attention, groups)
        if splits_vocabulary:
            _split_vocabulary(model, groups)

    vars(model)[_SPLIT_HEADS] = has_split_heads
    for layer in attention:
        vars(layer)["ulysses"] = Ulysses(groups, has_split_heads)
    for mixer in filter(delta_net.is_gated_delta_net, mixers.find(model)):
        vars(mixer)["token_ranks"] = groups
    for mixer in on_whole_rows:
        context.run_on_whole_rows(mixer, groups)
        if mixers.is_indexed(mixer):
            mixer.register_forward_pre_hook(partial(_count_whole_row, groups), with_kwargs=True)
    if on_whole_rows:
        notes.append(
            f"each of them runs the {len(on_whole_rows)} {type(on_whole_rows[0]).__name__} layers on whole rows"
        )
    return notes


def _count_whole_row(groups: Groups, _: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The mask of indexed attention counts the tokens before each place, and the model has counted only its slice."""
    if not groups.is_sliced:
        return None
    own = options["attention_mask"]
    counts = torch.arange((own.size(-1) - 1) * groups.tokens.size + 1, dtype=own.dtype, device=own.device)
    return args, options | {"attention_mask": counts.expand(*own.shape[:-1], -1)}


def _split_layers(plan: Sequence[Planned], attention: Sequence[nn.Module], groups: Groups) -> bool:
    """Returns whether attention's heads are split. All its layers get the same positions, so that is all or none."""
    has_split_heads = bool(attention) and {each.module for each in plan if each.is_region}.issuperset(attention)
    for planned in plan:
        if planned.is_region and (has_split_heads or planned.module not in attention):
            linears.split_region(
                planned.module, planned.on("outputs"), planned.on("inputs")[0], groups, planned.vectors
            )
        else:
            for layer, side in planned.layers.values():
                linears.split_alone(layer, side, groups)
    return has_split_heads


def _split_vocabulary(model: Any, groups: Groups) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_plain_head = isinstance(head, nn.Linear) and (type(head).forward is Head.forward or tensor_plan.is_plain(head))
    if isinstance(embedding, nn.Embedding) and is_plain_head:
        vocabulary.split(embedding, head, groups)


@contextlib.contextmanager
def with_positions(model: nn.Module, groups: Groups, batch: Batch, own: Batch) -> Iterator[Batch]:
    """Adds to a rank's own batch the positions of the tokens that its attention layers see."""
    tokens = batch["tokens"]
    positions = batch.get("position_ids")
    if positions is None:
        positions = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
    padded = F.pad(positions, (0, -tokens.size(1) % groups.tokens.size))
    group = groups.context if vars(model)[_SPLIT_HEADS] else groups.tokens
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ROPES_BY_LENGTH):
                stack.enter_context(_seeing_largest(module, positions.max()))
        yield own | {"own_position_ids": exchanges.own_part(group, 1, padded).contiguous()}


@contextlib.contextmanager
def _seeing_largest(rotary: nn.Module, largest: Tensor) -> Iterator[None]:
    """Gives a rotary module the whole batch's largest position, as one more token."""

    def longer(positions: Tensor) -> Tensor:
        return torch.cat([positions, largest.expand(*positions.shape[:-1], 1)], -1)

    def add(_: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if "position_ids" in options:
            return args, options | {"position_ids": longer(options["position_ids"])}
        return (args[0], longer(args[1]), *args[2:]), options

    def drop(_: nn.Module, args: object, tables: Tensor | tuple[Tensor, ...]) -> Any:
        return tables[:, :-1] if isinstance(tables, Tensor) else tuple(table[:, :-1] for table in tables)

    with rotary.register_forward_pre_hook(add, with_kwargs=True), rotary.register_forward_hook(drop):
        yield
