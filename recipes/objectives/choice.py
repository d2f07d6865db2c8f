"""From the value of `task.objective` to an objective."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from gacc.launcher.config import keys, plugins
from gacc.launcher.config.nodes import Slot
from gacc.launcher.errors import InputError
from gacc.ops.divergence import Divergence
from gacc.recipes.objectives.causal import Causal
from gacc.recipes.objectives.chat import Chat
from gacc.recipes.objectives.classify import MultiLabel, Regression, SingleLabel
from gacc.recipes.objectives.kto import Kto
from gacc.recipes.objectives.masked import Masked
from gacc.recipes.objectives.objective import Objective
from gacc.recipes.objectives.pairwise import Dpo, Orpo, SimPo
from gacc.recipes.objectives.replies import ReplyObjective

KEY = "task.objective"

SHIPPED: dict[str, type[Objective]] = {
    "causal": Causal,
    "masked": Masked,
    "chat": Chat,
    "single_label": SingleLabel,
    "multi_label": MultiLabel,
    "regression": Regression,
    "dpo": Dpo,
    "simpo": SimPo,
    "orpo": Orpo,
    "kto": Kto,
}

Choice = Objective | str | Mapping[str, Any] | None
"""An objective, a shipped one's name, a class's import path, or that path under `_target_` with its arguments."""


def chosen(choice: Choice, default: type[Objective], **settings: Any) -> Objective:
    """`settings` are the `task` keys that the user has changed. They are arguments of the objective."""
    if choice is None:
        return default(**settings)
    if isinstance(choice, str) and choice in SHIPPED:
        _require_arguments(SHIPPED[choice], settings, choice)
        return SHIPPED[choice](**settings)
    if isinstance(choice, str) and "." in choice:
        choice = {keys.TARGET: choice}
    if isinstance(choice, Mapping) and isinstance(choice.get(keys.TARGET), str):
        return _built(Slot.model_validate(choice), settings)
    if isinstance(choice, Mapping):
        raise InputError(f"{KEY} has arguments and no class. Name that with {KEY}._target_=my_module.MyObjective.")
    if not isinstance(choice, Objective):
        names = [name for name, kind in SHIPPED.items() if kind.style == default.style]
        raise InputError(
            f"{KEY} cannot be {choice!r}. Valid: {', '.join(names)}, or your own as my_module.MyObjective."
        )
    if settings:
        raise InputError(f"task.{next(iter(settings))} is set, and the objective is built already. Give it to that.")
    return choice


def changed(**keys: tuple[Any, Any]) -> dict[str, Any]:
    """From each key's value and its default, the keys that differ from their defaults."""
    return {name: value for name, (value, default) in keys.items() if value != default or isinstance(value, bool)}


def _require_arguments(kind: Callable[..., Any], settings: Mapping[str, Any], name: str) -> None:
    for key in settings:
        if key not in inspect.signature(kind).parameters:
            raise InputError(f"task.{key} is set, and {KEY}={name} has no use for it. Leave it out.")


def identity(objective: Objective) -> str:
    """What tells a user's objective from another: its class, and its attributes that are numbers or text.

    It is empty for a shipped one that its data identifies.
    """
    if type(objective) in SHIPPED.values() and not isinstance(objective, ReplyObjective):
        return ""
    attributes = vars(objective).items()
    settings = [f"{name}={value!r}" for name, value in attributes if isinstance(value, int | float | str | Divergence)]
    return f" under {type(objective).__name__}({', '.join(sorted(settings))})"


def _built(slot: Slot, settings: Mapping[str, Any]) -> Objective:
    factory = plugins.import_callable(slot.target, KEY)
    _require_arguments(factory, settings, slot.target)
    missing = sorted(getattr(factory, "__abstractmethods__", ()))
    if missing:
        raise InputError(f"{KEY}={slot.target} has no {', '.join(missing)}. Define them, or subclass a shipped one.")
    is_other_class = isinstance(factory, type) and not issubclass(factory, Objective)
    made = None if is_other_class else plugins.build(slot, KEY, **settings)
    if not isinstance(made, Objective):
        raise InputError(f"{KEY}={slot.target} is no objective. Subclass one of gacc.recipes.objectives.")
    return made
