"""Building the users' callbacks, and checking their hooks."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from gacc.launcher.checkpoint import objects
from gacc.launcher.config import keys, plugins
from gacc.launcher.config.nodes import Slot
from gacc.launcher.errors import InputError
from gacc.launcher.task import has_method, takes

HOOKS = {"on_start": ("run",), "on_update": ("run", "row"), "on_eval": ("run", "row"), "on_end": ("run",)}
_STATE = ("state_dict", "load_state_dict")


def build_callbacks(slots: Mapping[str, Slot] | None) -> dict[str, Any]:
    callbacks = {name: plugins.build(slot, f"callbacks.{name}") for name, slot in (slots or {}).items()}
    for name, callback in callbacks.items():
        _check_hooks(callback, f"callbacks.{name}")
        _check_state(callback, f"callbacks.{name}")
    return callbacks


def _check_hooks(callback: Any, key: str) -> None:
    valid = ", ".join(f"{hook}({', '.join(arguments)})" for hook, arguments in HOOKS.items())
    for name in dir(type(callback)):
        if callable(getattr(type(callback), name, None)) and _looks_like_a_hook(name):
            raise InputError(f"{key} has {name}, which is no hook.{keys.suggest(name, HOOKS)} Valid: {valid}.")
    hooks = [hook for hook in HOOKS if has_method(callback, hook)]
    if not hooks:
        raise InputError(f"{key} has no hook, so it would never be called. Give it one of: {valid}.")
    for hook in hooks:
        if not takes(callback, hook, len(HOOKS[hook])):
            raise InputError(f"The {hook} of {key} must take (self, {', '.join(HOOKS[hook])}).")


def _looks_like_a_hook(name: str) -> bool:
    """Whether a name that is no hook's was probably meant to be one."""
    if name in HOOKS or name.startswith("_"):
        return False
    return name.startswith("on_") or bool(get_close_matches(name, HOOKS, cutoff=0.8))


def _check_state(callback: Any, key: str) -> None:
    methods = [name for name in _STATE if has_method(callback, name)]
    if not methods:
        return
    if len(methods) == 1:
        raise InputError(f"{key} has only {methods[0]}. To be saved and resumed it needs both {' and '.join(_STATE)}.")
    try:
        objects.to_text(callback.state_dict())
    except objects.Unstorable as error:
        raise InputError(f"The state_dict() of {key} cannot be saved: it {error}.") from None
