"""From the value of `task.objective` to an objective."""

from collections.abc import Mapping
from typing import Any

from gacc.launcher.config import keys, plugins
from gacc.launcher.config.nodes import Slot
from gacc.launcher.errors import InputError
from gacc.recipes.objectives.causal import Causal
from gacc.recipes.objectives.chat import Chat
from gacc.recipes.objectives.classify import MultiLabel, Regression, SingleLabel
from gacc.recipes.objectives.masked import Masked
from gacc.recipes.objectives.objective import Objective

KEY = "task.objective"

SHIPPED: dict[str, type[Objective]] = {
    "causal": Causal,
    "masked": Masked,
    "chat": Chat,
    "single_label": SingleLabel,
    "multi_label": MultiLabel,
    "regression": Regression,
}

Choice = Objective | str | Mapping[str, Any] | None
"""An objective, a shipped one's name, a class's import path, or that path under `_target_` with its arguments."""


def chosen(choice: Choice, default: type[Objective]) -> Objective:
    if choice is None:
        return default()
    if isinstance(choice, str) and choice in SHIPPED:
        return SHIPPED[choice]()
    if isinstance(choice, str) and "." in choice:
        choice = {keys.TARGET: choice}
    if isinstance(choice, Mapping) and isinstance(choice.get(keys.TARGET), str):
        return _built(Slot.model_validate(choice))
    if isinstance(choice, Mapping):
        raise InputError(f"{KEY} has arguments and no class. Name that with {KEY}._target_=my_module.MyObjective.")
    if not isinstance(choice, Objective):
        names = [name for name, kind in SHIPPED.items() if kind.style == default.style]
        raise InputError(
            f"{KEY} cannot be {choice!r}. Valid: {', '.join(names)}, or your own as my_module.MyObjective."
        )
    return choice


def identity(objective: Objective) -> str:
    """What tells a user's objective from another: its class, and its attributes that are numbers or text.

    It is empty for a shipped one, which its data identifies.
    """
    if type(objective) in SHIPPED.values():
        return ""
    settings = [f"{name}={value!r}" for name, value in vars(objective).items() if isinstance(value, int | float | str)]
    return f" under {type(objective).__name__}({', '.join(sorted(settings))})"


def _built(slot: Slot) -> Objective:
    factory = plugins.import_callable(slot.target, KEY)
    missing = sorted(getattr(factory, "__abstractmethods__", ()))
    if missing:
        raise InputError(f"{KEY}={slot.target} has no {', '.join(missing)}. Define them, or subclass a shipped one.")
    is_other_class = isinstance(factory, type) and not issubclass(factory, Objective)
    made = None if is_other_class else plugins.build(slot, KEY)
    if not isinstance(made, Objective):
        raise InputError(f"{KEY}={slot.target} is no objective. Subclass one of gacc.recipes.objectives.")
    return made
