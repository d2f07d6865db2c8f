"""The loss scale. The loop skips an update that overflowed, whatever the policy."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from gacc.launcher.errors import InputError


class Scaler(Protocol):
    """Chooses the loss scale. Optional: `state_dict()` and `load_state_dict(state)`, for JSON that a resume needs."""

    scale: float

    def update(self, overflow: bool) -> None:
        """Adjusts the scale after an attempt. Every rank gets the same argument."""


class KnowsItsFloor(Protocol):
    """A scaler that may keep its scale after an overflow, and still lower it later."""

    def can_shrink(self, scale: float) -> bool:
        """Whether more overflows would lead to a scale below this one."""


def checked_scale(scaler: Scaler) -> float:
    if not (hasattr(scaler.scale, "__float__") and 0 < scaler.scale < math.inf):
        raise InputError(f"scaler._target_: its `scale` is {scaler.scale!r}. Valid: a finite number above 0.")
    return float(scaler.scale)


@dataclass
class StaticScaler:
    scale: float = 65536.0

    def update(self, overflow: bool) -> None:
        """Leaves the scale as it is."""


class NoScaler(StaticScaler):
    def __init__(self) -> None:
        super().__init__(1.0)


@dataclass
class DynamicScaler:
    scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 1
    min_scale: float = 1.0
    max_scale: float = 2.0**32

    def __post_init__(self) -> None:
        self._clean = 0
        """The attempts in a row with no overflow, since the scale last grew."""
        self._overflows = 0
        """The overflows since the scale last grew."""

    def update(self, overflow: bool) -> None:
        if overflow:
            self._clean = 0
            self._overflows += 1
            if self._overflows >= self.hysteresis:
                self.scale = max(self.scale * self.backoff_factor, self.min_scale)
            return
        self._clean += 1
        if self._clean >= self.growth_interval:
            self._clean = 0
            self._overflows = 0
            self.scale = min(self.scale * self.growth_factor, self.max_scale)

    def can_shrink(self, scale: float) -> bool:
        return scale > self.min_scale

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean": self._clean, "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = min(max(state["scale"], self.min_scale), self.max_scale)
        self._clean = state["clean"]
        self._overflows = state["overflows"]


def auto(precision: str, **options: Any) -> Scaler:
    """A dynamic scaler in fp16, the only precision with a range narrow enough to need one."""
    return DynamicScaler(**options) if precision == "fp16" else NoScaler()
