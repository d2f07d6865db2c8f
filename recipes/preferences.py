"""Learning from preferences, on the backbone that `+recipe=sft` would choose."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.objectives import Dpo, Kto, Pairwise
from gacc.recipes.objectives.choice import KEY, Choice, changed, chosen
from gacc.recipes.objectives.pairwise import GAMMA
from gacc.recipes.objectives.replies import BETA
from gacc.recipes.sft import sft
from gacc.recipes.task import TextTask

_PAIRWISE = ("dpo", "simpo", "orpo")


def dpo(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    *,
    init_run: Path | None = None,
    objective: Choice = "dpo",
    beta: float = BETA,
    gamma: float = GAMMA,
) -> TextTask:
    is_a_name = isinstance(objective, str) and "." not in objective
    if is_a_name and objective not in _PAIRWISE:
        raise InputError(
            f"{KEY} cannot be {objective!r}. Valid: {', '.join(_PAIRWISE)}, or your own as my_module.MyDpo."
        )
    made = chosen(objective, Dpo, **changed(beta=(beta, BETA), gamma=(gamma, GAMMA)))
    if not isinstance(made, Pairwise):
        raise InputError(f"{KEY} is a {type(made).__name__}, which takes no pairs. Subclass Dpo, or Pairwise.")
    return sft(model, data, run_dir, init_run=init_run, objective=made)


def kto(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    *,
    init_run: Path | None = None,
    beta: float = BETA,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> TextTask:
    return sft(model, data, run_dir, init_run=init_run, objective=Kto(beta, desirable_weight, undesirable_weight))
