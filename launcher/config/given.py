"""A task that `gacc.launcher.train` was given as an object. Run folders store the path of `task` as its `_target_`."""

from contextvars import ContextVar
from typing import Any

from gacc.launcher.errors import InputError

TARGET = f"{__name__}.task"
current: ContextVar[Any] = ContextVar("task", default=None)


def task(name: str) -> Any:
    """The object, while its call of `train` lasts. `name` is that of its class."""
    if current.get() is None:
        raise InputError(
            f"This run's task, a {name}, was an object that Python gave to train(), so gacc cannot build it. Resume "
            "with train(['run.dir=...'], task=...), or export the weights with `gacc export --plain`."
        )
    return current.get()
