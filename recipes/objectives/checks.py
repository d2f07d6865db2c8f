"""Refusing the mistakes in a user's objective that would fail far from their cause, or would not fail at all."""

import inspect
import logging
from collections.abc import Mapping

from torch import Tensor

from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch, has_method, spelling, takes
from gacc.launcher.task.inheritance import overrides
from gacc.ops import torch_private
from gacc.recipes.backbones.stack import FIELDS
from gacc.recipes.objectives.objective import HasLengths, HasMetrics, Objective, Scores

log = logging.getLogger(__name__)

_SHIPPED_FIELDS = ("tokens", "labels", *FIELDS)


def check_methods(objective: Objective) -> None:
    """Refuses a method with the wrong arguments, and warns of one that would never be called."""
    wanted = spelling.wanted_by(Objective, HasMetrics, Scores, HasLengths)
    for name, arguments in wanted.items():
        if has_method(objective, name) and not takes(objective, name, len(arguments)):
            found = ", ".join(inspect.signature(getattr(objective, name)).parameters)
            raise InputError(
                f"The objective has `{name}({found})`, and gacc calls `{name}({', '.join(arguments)})`. "
                "Give it those arguments, or another name if it is a helper."
            )
    for slip in spelling.slips(objective, wanted, "The objective"):
        log.warning(slip)
    if has_method(objective, "predict") != has_method(objective, "score"):
        log.warning("The objective has only one of `predict` and `score`, so evaluation calls neither.")


def with_extra_fields(objective: Objective, batch: Batch) -> Batch:
    """The batch with the objective's `extra_fields`.

    They may not touch a shipped field, whose usual meaning the model, `count` and the metrics rely on.
    """
    if not overrides(objective, "extra_fields"):
        return batch
    before = _marks(batch)
    given = dict(batch)  # The method may write into it.
    extra = objective.extra_fields(given)
    if not isinstance(extra, Mapping):
        raise InputError(f"The objective's extra_fields returned {type(extra).__name__}. Return a dict of new fields.")
    extended = {**batch, **given, **extra}
    after = _marks(extended)
    for name in _SHIPPED_FIELDS:
        if after.get(name) != before.get(name):
            raise InputError(
                f"The objective's extra_fields sets `{name}`, which is one of gacc's own fields. Give yours another "
                "name, and use it in `loss` and `count`."
            )
    return extended


def _marks(batch: Batch) -> dict[str, tuple[int, int]]:
    """For each field, what moves when it is replaced or written into."""
    marks = {}
    for name, value in batch.items():
        has_version = isinstance(value, Tensor) and not value.is_inference()
        marks[name] = (id(value), torch_private.version(value) if has_version else 0)
    return marks
