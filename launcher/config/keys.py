"""Questions about the schema: which class a node has, which keys it takes, and what they accept."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from gacc.launcher.config.nodes import Node, Slot
from gacc.launcher.config.schema import Config

TARGET = "_target_"
INHERITED = "_inherited_"
UNSET = "_unset_"
ANY_NAME = "NAME"
"""Stands for the name of a collection's entry, in a dotted key."""

_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}
_LIMITS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


def fields(node: type[Node]) -> dict[str, FieldInfo]:
    """The keys that a user may set, as they are spelled in YAML."""
    spelled = {field.alias or name: field for name, field in node.model_fields.items()}
    return {name: field for name, field in spelled.items() if name not in (INHERITED, UNSET)}


def section(field: FieldInfo) -> type[Node] | None:
    """The node class that a key holds, or None for a plain value."""
    for kind in (field.annotation, *get_args(field.annotation)):
        if isinstance(kind, type) and issubclass(kind, Node):
            return kind
    return None


def entry(field: FieldInfo) -> type[Node] | None:
    """The node class of the values of a collection: a key that maps the user's own names to sections."""
    kinds = (get_args(kind)[1] for kind in get_args(field.annotation) if get_origin(kind) is dict)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Node)), None)


@cache
def collections() -> frozenset[str]:
    return frozenset(name for name, _, field in walk() if entry(field))


def family(base: type[Node]) -> Iterator[type[Node]]:
    """`base` and the shipped choices for it. The bare `Slot`, which a task has, has none."""
    yield base
    if base is not Slot and issubclass(base, Slot):
        for child in base.__subclasses__():
            yield from family(child)


def default_target(node: type[Node]) -> str | None:
    field = fields(node).get(TARGET)
    return None if field is None or field.is_required() else str(field.default)


def node_class(field: FieldInfo, tree: dict[str, Any]) -> type[Node]:
    """The class that validates `tree`: the shipped one that its `_target_` names, else the base."""
    base = section(field)
    assert base is not None
    if TARGET not in tree:
        return type(field.default) if isinstance(field.default, Node) else base
    return next((node for node in family(base) if default_target(node) == tree[TARGET]), base)


def is_foreign(node: type[Node], tree: dict[str, Any]) -> bool:
    """Whether `tree` names a class whose arguments the schema does not describe."""
    return issubclass(node, Slot) and TARGET in tree and tree[TARGET] != default_target(node)


def walk(node: type[Node] = Config, prefix: str = "") -> Iterator[tuple[str, type[Node], FieldInfo]]:
    """Every plain key with its dotted name, once for each shipped class that has it."""
    for name, field in fields(node).items():
        if base := section(field):
            for choice in family(base):
                yield from walk(choice, f"{prefix}{name}.")
        else:
            yield prefix + name, node, field
            if inner := entry(field):
                yield from walk(inner, f"{prefix}{name}.{ANY_NAME}.")


def is_text(field: FieldInfo) -> bool:
    return _takes_text(field.annotation)


def _takes_text(kind: Any) -> bool:
    if get_origin(kind) in (Union, UnionType, Annotated):
        return any(map(_takes_text, get_args(kind)))
    return kind is str


def accepted(field: FieldInfo) -> str:
    """A key's valid values, in words."""
    return _describe(field.annotation, field.metadata)


def _describe(kind: Any, limits: Iterable[Any] = ()) -> str:
    origin = get_origin(kind)
    args = get_args(kind)
    if origin is Annotated:
        if described := getattr(args[1], "description", None):
            return str(described)
        own_limits: list[Any] = []
        for extra in args[1:]:
            if isinstance(extra, FieldInfo):
                own_limits += extra.metadata
        return _describe(args[0], own_limits)
    if origin is Literal:
        return ", ".join(map(str, args))
    if origin in (Union, UnionType):
        return ", or ".join(map(_describe, args))
    if origin is tuple and Ellipsis not in args:
        return f"a list of {len(args)}, each {_describe(args[0])}"
    if origin in (list, tuple):
        return f"a list, each {_describe(args[0])}"
    if origin is dict:
        return f"a mapping from {_describe(args[0])} to {_describe(args[1])}"
    if isinstance(kind, type) and issubclass(kind, Node):
        return f"a section with the keys {', '.join(fields(kind))}"
    bounds = []
    for limit in limits:
        for name, sign in _LIMITS.items():
            if hasattr(limit, name):
                bounds.append(f"{sign} {_bound(getattr(limit, name))}")
    return f"{_NAMES.get(kind, 'a value')} {' and '.join(bounds)}".strip()


def _bound(value: float) -> str:
    return f"{value:.0e}".replace("e+", "e") if isinstance(value, float) and value >= 1e9 else str(value)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence, with a space before it, that offers the nearest choice. Empty if none is near."""
    near = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{near[0]}?" if near else ""
