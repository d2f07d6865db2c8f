"""A task's `predict` and `score`: metrics that need all the evaluation rows at once, such as AUC or a median."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.launcher.cluster.failure import users_frames
from gacc.launcher.errors import InputError, SavesFirst
from gacc.launcher.model import rows
from gacc.launcher.task import as_number, takes


class ScoreFailed(SavesFirst):
    """The task's `score` raised. The message has the user's own frames."""


class Rows(NamedTuple):
    """What `predict` gave for one micro-batch."""

    indices: Sequence[int]
    columns: dict[str, Tensor]


def are_scored(task: Any) -> bool:
    """Whether a task has both methods. A helper of its own may have either name, with other arguments."""
    return takes(task, "score", 1) and takes(task, "predict", 2)


def checked(outputs: Mapping[str, object], indices: Sequence[int]) -> Rows:
    """One micro-batch's outputs as copies on the CPU, with low-precision numbers in fp32."""
    columns = rows.as_columns(outputs, len(indices), "predict")
    return Rows(indices, {name: rows.widened(x.detach().to("cpu", copy=True)) for name, x in columns.items()})


def in_order(parts: Sequence[Rows]) -> Rows:
    """Joins micro-batches, and sorts their rows by the samples' indices."""
    rows.require_alike((part.columns for part in parts), "predict")
    first = parts[0].columns
    indices, places = torch.tensor(list(itertools.chain(*(part.indices for part in parts)))).sort(stable=True)
    return Rows(indices.tolist(), {name: torch.cat([part.columns[name] for part in parts])[places] for name in first})


def score(task: Any, parts: Sequence[Rows], taken: Iterable[str]) -> dict[str, float]:
    """The task's scores, as fields of an eval row that has the fields `taken` already."""
    columns = in_order(parts).columns
    try:
        scores = task.score(columns)
    except Exception as error:
        raise ScoreFailed(f"The task's score failed:\n{users_frames(error)}") from error
    if not isinstance(scores, Mapping):
        raise InputError(f"The task's score returned a {type(scores).__name__}. Return a dict of numbers, by name.")
    fields = {f"eval_{name}": as_number(value, f"The task's score {name}") for name, value in scores.items()}
    if clash := min(fields.keys() & taken, default=None):
        raise InputError(f"The task's score {clash.removeprefix('eval_')} would replace {clash}. Give it another name.")
    return fields
