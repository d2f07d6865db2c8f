"""Choosing the tokens whose rows train under LoRA: those that the data uses, and that the base model never learnt."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from gacc.launcher.assembly.instantiate import first_weights
from gacc.launcher.checkpoint import base as bases
from gacc.launcher.checkpoint.manifest import Adapter
from gacc.launcher.distributed.world import World
from gacc.launcher.model import frozen, token_rows, unlearnt
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.task import Vocabulary, has_method

PACE = 200.0
"""The factor on the rows' learning rate, for each unit of the usual size of a table's elements.

A row has to move by about its own length, where an adapter changes a matrix a little. At a learning rate of 2e-4, an
update of Adam moves it by up to 4% of that.
"""
_SHOWN = 12
"""The most tokens that the summary names."""


def choose(
    task: Any, model: nn.Module, seed: int, base: bases.Base | None, inherited: Adapter | None, world: World
) -> TokenRows | None:
    """The rows of a new run. Those of the adapter that it starts from come first, so that they keep their places."""
    before = inherited.token_rows if inherited else None
    vocabulary = _vocabulary(task, model)
    if vocabulary is None or not (vocabulary.marks or vocabulary.added):
        return before
    source = bases.Overlaid(base, frozen.BuiltWeights(model, first_weights(task, model, seed)))
    tables = [
        unlearnt.Table(source, name, vocabulary.stored, model.get_parameter(name).shape[1])
        for name in _tables(task, model, vocabulary)
        if inherited is None or name not in inherited.also_trained
    ]
    # One rank decides, since a row at the limit could fall on either side on another machine.
    return world.broadcast_object(_examine(tables, vocabulary, before) if world.rank == 0 else None)


def _vocabulary(task: Any, model: nn.Module) -> Vocabulary | None:
    return task.vocabulary(model) if has_method(task, "vocabulary") else None


def _tables(task: Any, model: nn.Module, vocabulary: Vocabulary) -> list[str]:
    """The tables that may get rows. One that the task calls untrained for any reason but its growth trains whole."""
    untrained = task.untrained(model) if has_method(task, "untrained") else ()
    return [
        name
        for name in vocabulary.tables
        if name not in untrained or len(model.get_parameter(name)) > vocabulary.stored
    ]


def _examine(tables: Sequence[unlearnt.Table], vocabulary: Vocabulary, before: TokenRows | None) -> TokenRows | None:
    kept = before.ids if before else []
    doubtful = sorted(set(vocabulary.marks) - set(vocabulary.added) - set(kept))
    found = set(vocabulary.added).union(*(table.unlearnt(doubtful) for table in tables))
    if not (ids := kept + sorted(found - set(kept))):
        return None
    lr_scales = {table.name: max(round(PACE * table.spread / math.sqrt(table.width), 1), 1.0) for table in tables}
    return TokenRows(ids=ids, lr_scales=lr_scales)


def at_most(task: Any, model: nn.Module) -> TokenRows | None:
    """The rows that may train, for a plan, which reads no weights."""
    vocabulary = _vocabulary(task, model)
    if vocabulary is None or not (ids := sorted({*vocabulary.marks, *vocabulary.added})):
        return None
    return TokenRows(ids=ids, lr_scales=dict.fromkeys(_tables(task, model, vocabulary), 1.0))


def summary(task: Any, model: nn.Module, is_decided: bool = True) -> dict[str, str]:
    """The plan's line on the rows. Call it before the model is split."""
    if (rows := token_rows.of(model)) is None:
        return {}
    vocabulary = _vocabulary(task, model)
    names = [(vocabulary and vocabulary.name(id)) or str(id) for id in rows.ids[:_SHOWN]]
    tokens = " ".join(names) + (f" and {len(rows.ids) - _SHOWN:,} more" if len(rows.ids) > _SHOWN else "")
    if not is_decided:
        return {"token rows": f"counted for {tokens}; the run trains those that the base never learnt"}
    tables = " and ".join(f"{name} at {scale:g} x the learning rate" for name, scale in rows.lr_scales.items())
    return {"token rows": f"the base never learnt {tokens}, so their rows train, in {tables}"}
