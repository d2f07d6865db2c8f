"""Pointing out a method that gacc will never call, because its name is misspelt or its arguments do not fit."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from difflib import SequenceMatcher
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from gacc.launcher.task.abilities import ABILITIES, HasBatchLoss, Traits, methods_of
from gacc.launcher.task.calls import has_method, takes
from gacc.launcher.task.protocol import Task

Wanted = Mapping[str, Sequence[str] | None]
"""The names that gacc looks for. A method has the names of its arguments, and an attribute that is a bool has None."""

_NEAR = 0.85
"""The least `difflib` ratio of a misspelling. `metric` is near `metrics`, and `store` is not near `score`."""
_COMMON_HELPERS = {"counter", "encoder", "exporter", "initialiser", "initializer", "mode", "pad", "scorer", "token"}
"""Names that are near a wanted one, and more often mean something else."""


def wanted_by(*protocols: type) -> dict[str, Sequence[str]]:
    """The methods that these protocols declare, with the arguments that have no default."""
    wanted: dict[str, Sequence[str]] = {}
    for protocol in protocols:
        for name in methods_of(protocol):
            _, *parameters = inspect.signature(getattr(protocol, name)).parameters.values()
            wanted[name] = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return wanted


def task_slips(task: object) -> list[str]:
    """A warning for each slip in a task's methods and traits."""
    protocols = [Task, *ABILITIES]
    if has_method(task, "loss"):  # An `encode` is then a helper of the task's own.
        protocols.remove(HasBatchLoss)
    wanted: dict[str, Sequence[str] | None] = {**wanted_by(*protocols)}
    has_score = _defines_method(task, "score") and takes(task, "score", 1)
    if _defines_method(task, "predict") and not has_score:
        del wanted["predict"]  # It is a common name for a helper, and gacc calls it only to feed `score`.
    for trait in fields(Traits):
        wanted[trait.name] = None
    return slips(task, wanted, "The task")


def slips(owner: Any, wanted: Wanted, subject: str) -> list[str]:
    """A warning for each public name of `owner` that looks like a slip. Each starts with `subject`.

    A slip is a name near a wanted one that the object lacks or only inherits, a name near any other inherited method,
    or a wanted method whose arguments do not fit. A helper that the object's own code uses is none.
    """
    classes: list[Any] = [kind for kind in type(owner).__mro__ if kind not in nn.Module.__mro__]
    warnings = []
    for name, meant in _misspellings(owner, classes, wanted):
        if not _is_used(name, classes):
            warnings.append(
                f"{subject} has `{name}`, which nothing uses. Did you mean `{meant}`? "
                f"If not, name it `_{name}` to end this warning."
            )
    for name, arguments in wanted.items():
        if arguments is None or not _defines_method(owner, name) or takes(owner, name, len(arguments)):
            continue
        # An override of a method that fits is no helper, even though the parent's code calls it.
        parent_fits = any(takes(super(kind, owner), name, len(arguments)) for kind in classes)
        if parent_fits or not _is_used(name, classes):
            found = ", ".join(inspect.signature(getattr(owner, name)).parameters)
            warnings.append(
                f"{subject} has `{name}({found})`, and gacc looks for `{name}({', '.join(arguments)})`. "
                "Give it those arguments, or another name if it is a helper."
            )
    return warnings


def _misspellings(owner: object, classes: Sequence[type], wanted: Wanted) -> Iterator[tuple[str, str]]:
    """Each new name that is near a wanted or inherited one, with that one."""
    flags = [name for name, arguments in wanted.items() if arguments is None]
    attributes = {name: value for name, value in getattr(owner, "__dict__", {}).items() if isinstance(value, bool)}
    namespaces: list[Mapping[str, Any]] = [attributes, *map(vars, classes)]
    defined: set[str] = set()  # A class that has both spellings, or whose subclass has, means the two to differ.
    for index, namespace in enumerate(namespaces):
        defined.update(namespace)
        inherited = {name: value for base in namespaces[index + 1 :] for name, value in base.items()}
        for name, value in namespace.items():
            if name.startswith("_") or name in wanted or name in inherited or name in _COMMON_HELPERS:
                continue
            if hasattr(nn.Module, name) or name == "training":
                continue
            if _is_method(value):
                candidates = [*wanted, *(other for other in inherited if _is_method(inherited[other]))]
            elif isinstance(value, bool | property):
                candidates = flags
            else:
                continue
            meant = _nearest(name, (other for other in candidates if other not in defined))
            if meant is not None:
                yield name, meant


def _defines_method(owner: object, name: str) -> bool:
    """Unlike `has_method`, this runs no property, which may need data that is yet to be read."""
    return _is_method(inspect.getattr_static(owner, name, None)) and has_method(owner, name)


def _is_method(value: object) -> bool:
    return isinstance(value, FunctionType | staticmethod | classmethod)


def _nearest(name: str, candidates: Iterable[str]) -> str | None:
    likeness = {other: _likeness(name, other) for other in candidates if not other.startswith("_")}
    best = max(likeness, key=likeness.__getitem__, default=None)
    return best if best is not None and likeness[best] >= _NEAR else None


def _likeness(name: str, other: str) -> float:
    """A ratio up to 1 that ignores case and underscores. Two swapped letters count as near, however short the name."""
    first, second = (text.lower().replace("_", "") for text in (name, other))
    ratio = SequenceMatcher(None, first, second).ratio()
    is_swap = sorted(first) == sorted(second) and sum(map(str.__ne__, first, second)) == 2
    return max(ratio, _NEAR) if is_swap else ratio


def _is_used(name: str, classes: Sequence[type]) -> bool:
    """Whether any method of these classes mentions the name."""
    for kind in classes:
        for member in vars(kind).values():
            code = _code_of(member)
            if code is not None and _mentions(code, name):
                return True
    return False


def _code_of(member: Any) -> CodeType | None:
    """The code of a method, also under `property`, `cached_property`, `staticmethod` or a decorator."""
    function = getattr(member, "fget", getattr(member, "func", member))
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code if isinstance(code, CodeType) else None


def _mentions(code: CodeType, name: str) -> bool:
    """Whether the code, or a function or comprehension inside it, uses an attribute or a global of that name."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return name in code.co_names or any(_mentions(each, name) for each in inner)
