"""The learning rate of each update."""

import math
from dataclasses import dataclass
from typing import Protocol

from gacc.launcher.errors import InputError


class Schedule(Protocol):
    def rate(self, peak: float, step: int, steps: int) -> float:
        """The rate of the next update, when `step` of the run's `steps` have been applied."""


def checked_rate(schedule: Schedule, peak: float, step: int, steps: int) -> float:
    rate = schedule.rate(peak, step, steps)
    if not (hasattr(rate, "__float__") and math.isfinite(rate)):
        raise InputError(f"schedule._target_: rate({peak:g}, {step}, {steps}) gave {rate!r}. Return a finite number.")
    return float(rate)


@dataclass
class Constant:
    warmup_steps: int = 0

    def rate(self, peak: float, step: int, steps: int) -> float:
        if step < self.warmup_steps:
            return peak * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / max(steps - self.warmup_steps, 1)
        return self.after_warmup(peak, progress)

    def after_warmup(self, peak: float, progress: float) -> float:
        return peak


@dataclass
class Linear(Constant):
    min_lr: float = 0.0

    def after_warmup(self, peak: float, progress: float) -> float:
        return self.min_lr + (peak - self.min_lr) * self.remaining(min(progress, 1.0))

    def remaining(self, progress: float) -> float:
        return 1 - progress


@dataclass
class Cosine(Linear):
    def remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class Wsd(Linear):
    """Warm-up, stable, decay. Until the decay starts, the rate does not depend on the run's length."""

    decay_steps: int | None = None

    def decay_start(self, steps: int) -> int:
        decay_steps = steps // 5 if self.decay_steps is None else self.decay_steps
        return max(steps - decay_steps, self.warmup_steps)

    def rate(self, peak: float, step: int, steps: int) -> float:
        if step < self.warmup_steps:
            return super().rate(peak, step, steps)
        start = self.decay_start(steps)
        if step <= start:
            return peak
        progress = (step - start) / max(steps - start, 1)
        return self.after_warmup(peak, progress)


@dataclass
class Poly(Linear):
    power: float = 0.5
    from_start: bool = False

    def rate(self, peak: float, step: int, steps: int) -> float:
        if self.from_start and step >= self.warmup_steps:
            return self.after_warmup(peak, step / steps)
        return super().rate(peak, step, steps)

    def remaining(self, progress: float) -> float:
        return math.pow(1 - progress, self.power)
