"""Checking the numbers that an objective takes from the `task` keys."""

from typing import Any

from gacc.launcher.errors import InputError

_LARGEST = 1e6


def positive(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not 0 < value <= _LARGEST:
        raise InputError(f"task.{name} cannot be {value!r}. Valid: a number above 0, up to {_LARGEST:,.0f}.")
    return float(value)


def not_negative(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not 0 <= value <= _LARGEST:
        raise InputError(f"task.{name} cannot be {value!r}. Valid: a number from 0 to {_LARGEST:,.0f}.")
    return float(value)
