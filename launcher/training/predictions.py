"""A task's `predict` and `score`: metrics that need all the evaluation rows at once, such as AUC or a median."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.launcher.cluster.failure import users_frames
from gacc.launcher.errors import InputError, SavesFirst
from gacc.launcher.model import rows
from gacc.launcher.task import as_number, takes
from gacc.launcher.task.abilities import Scores, supports


class ScoreFailed(SavesFirst):
    """The task's `score` raised. The message has the user's own frames."""


class Rows(NamedTuple):
    """What `predict` gave for one micro-batch."""

    indices: Sequence[int]
    columns: dict[str, Tensor]


def are_scored(task: object) -> bool:
    """Whether a task has both methods. A helper of its own may have either name, with other arguments."""
    return supports(task, Scores) and takes(task, "score", 1) and takes(task, "predict", 2)


def checked(outputs: Mapping[str, object], indices: Sequence[int]) -> Rows:
    """One micro-batch's outputs as copies on the CPU, with low-precision numbers in fp32."""
    columns = rows.as_columns(outputs, len(indices), "predict")
    copies = {name: column.detach().to("cpu", copy=True) for name, column in columns.items()}
    return Rows(indices, {name: rows.widened(column) for name, column in copies.items()})


def in_order(parts: Sequence[Rows]) -> Rows:
    """Joins micro-batches, and sorts their rows by the samples' indices."""
    rows.require_alike((part.columns for part in parts), "predict")
    all_indices = list(itertools.chain.from_iterable(part.indices for part in parts))
    indices, places = torch.tensor(all_indices).sort(stable=True)
    columns = {}
    for name in parts[0].columns:
        joined = torch.cat([part.columns[name] for part in parts])
        columns[name] = joined[places]
    return Rows(indices.tolist(), columns)


def score(task: object, parts: Sequence[Rows], taken: Iterable[str]) -> dict[str, float]:
    """The task's scores, as fields of an eval row that has the fields `taken` already."""
    assert supports(task, Scores)
    columns = in_order(parts).columns
    try:
        scores = task.score(columns)
    except Exception as error:
        raise ScoreFailed(f"The task's score failed:\n{users_frames(error)}") from error
    if not isinstance(scores, Mapping):
        raise InputError(f"The task's score returned a {type(scores).__name__}. Return a dict of numbers, by name.")
    fields = {f"eval_{name}": as_number(value, f"The task's score {name}") for name, value in scores.items()}
    clashes = fields.keys() & taken
    if clashes:
        clash = min(clashes)
        raise InputError(f"The task's score {clash.removeprefix('eval_')} would replace {clash}. Give it another name.")
    return fields
