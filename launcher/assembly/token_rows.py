"""Choosing the tokens whose rows train under LoRA: those that the data uses, and that the base model never learnt."""

import math
from collections.abc import Sequence

from torch import nn

from gacc.launcher.assembly.instantiate import first_weights
from gacc.launcher.checkpoint import base as bases
from gacc.launcher.checkpoint.manifest import Adapter
from gacc.launcher.distributed.world import World
from gacc.launcher.model import frozen, peft_start, token_rows, unlearnt
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.task import Task, Vocabulary
from gacc.launcher.task.abilities import HasUntrained, supports

PACE = 200.0
"""The factor on the rows' learning rate, for each unit of the usual size of a table's elements.

A row has to move by about its own length, where an adapter changes a matrix a little. At a learning rate of 2e-4, an
update of Adam moves it by up to 4% of that.
"""
_SHOWN = 12
"""The most tokens that the summary names."""


def choose(
    task: Task,
    model: nn.Module,
    seed: int,
    base: bases.Base | None,
    inherited: Adapter | None,
    world: World,
    vocabulary: Vocabulary | None,
) -> TokenRows | None:
    """The rows of a new run. Those of the adapter that it starts from come first, so that they keep their places."""
    before = inherited.token_rows if inherited else None
    start = peft_start.of(task)
    given = [] if start is None else start.trained_tokens()
    if vocabulary is None or not (vocabulary.marks or vocabulary.added or given):
        return before
    source = bases.Overlaid(base, frozen.BuiltWeights(model, first_weights(task, model, seed)))
    trained_whole = inherited.also_trained if inherited else []
    tables = [
        unlearnt.Table(source, name, vocabulary.stored, model.get_parameter(name).shape[1])
        for name in _tables(task, model, vocabulary)
        if name not in trained_whole
    ]
    kept = before.ids if before else list(dict.fromkeys(given))
    # One rank decides, since a row at the limit could fall on either side on another machine.
    rows = _examine(tables, vocabulary, kept) if world.rank == 0 else None
    return world.broadcast_object(rows)


def _tables(task: Task, model: nn.Module, vocabulary: Vocabulary) -> list[str]:
    """The tables that may get rows. One that the task calls untrained for any reason but its growth trains whole."""
    untrained = task.untrained(model) if supports(task, HasUntrained) else ()
    tables = []
    for name in vocabulary.tables:
        has_grown = name in untrained and len(model.get_parameter(name)) > vocabulary.stored
        if has_grown or name not in untrained:
            tables.append(name)
    return tables


def _examine(tables: Sequence[unlearnt.Table], vocabulary: Vocabulary, kept: list[int]) -> TokenRows | None:
    doubtful = sorted(set(vocabulary.marks) - set(vocabulary.added) - set(kept))
    found = set(vocabulary.added)
    for table in tables:
        found.update(table.unlearnt(doubtful))
    ids = kept + sorted(found - set(kept))
    if not ids:
        return None
    return TokenRows(ids=ids, lr_scales={table.name: _lr_scale(table) for table in tables})


def _lr_scale(table: unlearnt.Table) -> float:
    return max(round(PACE * table.spread / math.sqrt(table.width), 1), 1.0)


def at_most(task: Task, model: nn.Module, vocabulary: Vocabulary | None) -> TokenRows | None:
    """The rows that may train, for a plan, which reads no weights."""
    if vocabulary is None:
        return None
    ids = sorted({*vocabulary.marks, *vocabulary.added})
    if not ids:
        return None
    return TokenRows(ids=ids, lr_scales=dict.fromkeys(_tables(task, model, vocabulary), 1.0))


def summary(vocabulary: Vocabulary | None, model: nn.Module, is_decided: bool) -> dict[str, str]:
    """The summary's line on the rows. Call it before the model is split."""
    rows = token_rows.of(model)
    if rows is None:
        return {}
    tokens = " ".join(_token_name(vocabulary, id) for id in rows.ids[:_SHOWN])
    if len(rows.ids) > _SHOWN:
        tokens += f" and {len(rows.ids) - _SHOWN:,} more"
    if not is_decided:
        return {"token rows": f"counted for {tokens}; the run trains those that the base never learnt"}
    tables = " and ".join(f"{name} at {scale:g} x the learning rate" for name, scale in rows.lr_scales.items())
    return {"token rows": f"the base never learnt {tokens}, so their rows train, in {tables}"}


def _token_name(vocabulary: Vocabulary | None, id: int) -> str:
    name = None if vocabulary is None else vocabulary.name(id)
    return name if name else str(id)
