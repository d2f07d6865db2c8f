"""Whether what a class says of its methods is still true in a subclass."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def namespaces(owner: object) -> Iterator[Mapping[str, Any]]:
    """Where Python looks an attribute up, in order."""
    yield getattr(owner, "__dict__", {})
    yield from map(vars, type(owner).__mro__)


def overrides(owner: object, *methods: str) -> bool:
    """Whether one of `methods` is defined again below the class that first has it."""
    return any(sum(method in namespace for namespace in namespaces(owner)) > 1 for method in methods)


def still_holds(owner: object, claim: str, *methods: str) -> bool:
    """Whether none of `methods` is overridden below the class that defines `claim`.

    It is Python's own rule for `__hash__`, which a subclass loses by overriding `__eq__` unless it names both.
    """
    for namespace in namespaces(owner):
        if claim in namespace:
            return True
        if any(method in namespace for method in methods):
            return False
    return False


class trait:
    """A computed flag. Unlike a `property`, it lets a subclass assign its own value to `self`."""

    def __init__(self, compute: Callable[[Any], bool]) -> None:
        self._compute = compute

    def __get__(self, owner: object, kind: type | None = None) -> bool:
        return owner is not None and self._compute(owner)
