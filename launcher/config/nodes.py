"""What a section of the config is made of, for the launcher's schema and the recipes' alike."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, ClassVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from gacc.launcher.errors import InputError

Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
PathText = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]
SMALLEST_SHARE = 1e-6
"""The least share of a source in a mix. Finding a place in the stream takes a step for each 1 / share samples."""


def key(default: Any, meaning: str) -> Any:
    return Field(default=default, description=meaning)


def check_weights(what: str, weights: Mapping[str, Any]) -> None:
    """Refuses the weights of a mix's sources unless they give shares."""
    for name, weight in weights.items():
        if isinstance(weight, bool) or not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise InputError(f"{what} has the weight {weight!r} for {name}. Valid: a finite number >= 0.")
    total = sum(weights.values())
    if not total:
        raise InputError(f"{what} has no source with a weight above 0. Give it one.")
    for name, weight in weights.items():
        if 0 < weight < SMALLEST_SHARE * total:
            raise InputError(
                f"{what} gives {name} a share of {weight / total:.2g}, and the least is {SMALLEST_SHARE:g}. "
                "Raise its weight, or set that to 0."
            )


def _takes_bool(kind: Any) -> bool:
    return kind is bool or any(map(_takes_bool, get_args(kind)))


class Node(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _bools_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        parts = [value]
        if isinstance(value, dict):
            parts = list(value.values())
        elif isinstance(value, list | tuple):
            parts = list(value)
        if not _takes_bool(kind) and any(isinstance(part, bool) for part in parts):
            raise ValueError("true and false are not numbers")
        return value

    @field_validator("*")
    @classmethod
    def _whole_numbers_have_63_bits(cls, value: Any) -> Any:
        if isinstance(value, int) and value >= 2**63:
            raise ValueError("too large")
        return value


class Slot(Node):
    """A node that names a class. Its other keys are that class's arguments.

    A user's class may take keys that the schema does not know, so extras are allowed here. They are
    refused for gacc's own classes when the config is checked.
    """

    model_config = ConfigDict(extra="allow")

    launcher_keys: ClassVar[frozenset[str]] = frozenset()
    """Keys that the launcher reads itself. The class gets one only if it asks for it by name."""

    target: str = Field(alias="_target_", description="The class to build")
    inherited: tuple[str, ...] = Field(default=(), alias="_inherited_")
    """Keys that only gacc's own files set. A user's class need not take them, and gacc may shorten such a warm-up."""


class Loading(Node):
    """The keys of `data` that the launcher reads, for every task."""

    shuffle: bool = key(True, "Shuffle each epoch; false takes samples by index")
    workers: Annotated[int, Field(ge=0, le=256)] = key(0, "Loader processes for each rank")


@dataclass(frozen=True)
class Draft:
    """A composed config that is yet to be validated."""

    tree: Mapping[str, Any]
    set_by_user: Set[str]
    """The keys on the command line and in the user's own recipes. Those of a saved config are not among them."""
    may_fetch: bool
    """Whether the network may be asked."""


@dataclass(frozen=True)
class TaskSettings:
    """The sections `model` and `data`, which reach a task by reference, and how the launcher treats their keys."""

    model: type[Node]
    data: type[Loading]
    completer: str
    """`module:function`, from a `Draft` to the values that the files it names decide, by their dotted keys."""
    check: Callable[[Any], None]
    """Takes a config, and refuses values that do not go together."""
    notes: Callable[[Any, str, Set[str]], Iterable[str]]
    """From a config, a command's name and the keys on its command line to what the user should be told."""
    replaces: Mapping[str, tuple[str, ...]]
    """Keys that, once set, cancel what gacc's own files give to those others."""
    follows: Mapping[str, str]
    """Keys that the task may fit to what another key names. Their section's `_inherited_` lists the unset ones."""
    alternatives: tuple[tuple[str, str], ...]
    """Pairs of keys of which one may be set. A later layer's cancels an earlier layer's."""
    exclusive: tuple[tuple[str, str], ...]
    """Pairs of keys of which the user may set one. That cancels a shipped recipe's or a saved config's other one."""
    is_input: Callable[[str, str], bool]
    """From a key and its text, which could be a path, to whether that is something that the task reads."""
    location_keys: tuple[str, ...]
    """Keys that say only where the data is, so a resume asks the task's fingerprint whether it is other data."""
    speed_keys: tuple[str, ...]
    """Keys that change no result."""
    start_keys: tuple[str, ...]
    """Keys that give the first weights, and so have no effect on a resume."""
    eval_keys: tuple[str, ...]
    """Keys that name the evaluation data."""
    asset_keys: tuple[str, ...]
    """Keys that name something that a run folder keeps, and accept such a folder."""
    assets: tuple[str, ...]
    """What tasks write in a run folder before training."""
