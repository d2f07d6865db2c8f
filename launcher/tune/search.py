"""Searching one key at a time, within a time budget. The fastest setting is then timed again beside the first.

Until a gain is confirmed the search goes on, so it uses the whole budget before it says that there is none.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from gacc.launcher.config.savings import Setting
from gacc.launcher.errors import GaccError
from gacc.launcher.tune.space import Ladder, Space, Timing

LEAST_NOISE = 0.02
"""A gain below this share of the time never counts."""
ROUNDS = 3
"""The rounds of the rematch, if the budget allows."""
FEWEST_ROUNDS = 2
_HUNG = 5
"""A trial is given up after this many times as long as the first one took."""


@dataclass(frozen=True)
class TrialFailure:
    kind: Literal["out of memory", "timed out", "failed"]
    message: str = ""


Measure = Callable[[Setting, float], Timing | TrialFailure]
"""Runs a setting, and comes back within that many seconds."""


@dataclass
class Trial:
    setting: Setting
    results: list[Timing | TrialFailure] = field(default_factory=list)
    cost: float = 0.0
    """Seconds that its latest run took, start-up included."""

    @property
    def timings(self) -> list[Timing]:
        return [result for result in self.results if isinstance(result, Timing)]

    @property
    def has_failed(self) -> bool:
        return len(self.timings) < len(self.results)

    @property
    def seconds(self) -> float:
        return statistics.median(timing.seconds for timing in self.timings)


@dataclass(frozen=True)
class Advice:
    setting: Setting
    reason: str


class Search:
    def __init__(self, space: Space, measure: Measure, left: Callable[[], float]) -> None:
        """`left()` gives the seconds that remain of the budget."""
        self._space = space
        self._measure = measure
        self._left = left
        self.trials: list[Trial] = []
        self._first_cost = 0.0
        self.noise = LEAST_NOISE
        self.unfinished: list[str] = []
        """Keys that the budget did not cover."""

    def _run(self, trial: Trial, limit: float) -> Timing | TrialFailure:
        if not trial.results:
            self.trials.append(trial)
        before = self._left()
        result = self._measure(trial.setting, limit) if limit > 0 else TrialFailure("timed out")
        trial.results.append(result)
        trial.cost = before - self._left()
        return result

    def _run_again(self, trial: Trial) -> Timing | TrialFailure:
        return self._run(trial, min(self._left(), _HUNG * trial.cost))

    def _baseline(self) -> Trial:
        """The config as given, or the first with less memory that fits."""
        waiting = [{}, *self._space.smaller()]
        while waiting:
            trial = Trial(waiting.pop(0))
            result = self._run(trial, self._left())
            if isinstance(result, Timing) and self._space.rules_out(trial.setting, result):
                self.trials.remove(trial)
                waiting = list(self._space.smaller())
                continue
            if isinstance(result, Timing):
                return trial
            if result.kind == "timed out":
                raise GaccError(
                    "The budget ended before one setting was measured. Raise --budget, or run `gacc prepare` first."
                )
            if result.kind == "failed":
                raise GaccError(result.message)
        raise GaccError(
            "Every speed setting ran out of memory. `gacc plan --fit` says how many GPUs or what else would be enough."
        )

    def _reserve(self, base: Trial, best: Trial) -> float:
        """The seconds to keep for the rematch, with a margin."""
        return 1.4 * FEWEST_ROUNDS * (base.cost + best.cost)

    def _climb(self, key: str, ladder: Ladder, start: Trial, base: Trial, best: Trial) -> Trial:
        """Tries each rung on top of `start`, until one fails or is slower. Returns the best trial so far."""
        for rung in ladder:
            setting = self._space.changes(start.setting | rung)
            if any(trial.setting == setting and not trial.timings for trial in self.trials):
                break  # It has run out of memory already.
            room = self._left() - self._reserve(base, best)
            if room < 1.2 * best.cost:
                if key not in self.unfinished:
                    self.unfinished.append(key)
                break
            trial = Trial(setting)
            result = self._run(trial, min(room, _HUNG * max(self._first_cost, base.cost)))
            if isinstance(result, TrialFailure) or result.seconds > best.seconds * (1 + self.noise):
                break
            if result.seconds * (1 + max(self.noise, result.spread)) < best.seconds:
                best = trial
        return best

    def _rematch(self, base: Trial, best: Trial) -> Advice:
        """Times the two again in turns, since the search also picks whichever setting was lucky."""
        ratios: list[float] = []
        # A round that is needed is begun even if it may not fit: its trials end with the budget.
        while len(ratios) < FEWEST_ROUNDS or (len(ratios) < ROUNDS and self._left() > base.cost + best.cost):
            old = self._run_again(base)
            new = self._run_again(best)
            if isinstance(new, TrialFailure) and (new.kind != "timed out" or self._left() > 1):
                return Advice(base.setting, f"The fastest setting did not run again: {new.kind}.")
            if isinstance(old, TrialFailure) or isinstance(new, TrialFailure):
                break
            ratios.append(old.seconds / new.seconds)
        if len(ratios) < FEWEST_ROUNDS:
            return Advice(base.setting, "The fastest setting could not be confirmed in time. Raise --budget.")
        shown = ", ".join(f"{ratio:.2f}x" for ratio in ratios)
        if min(ratios) <= 1 or statistics.median(ratios) <= 1 + self.noise:
            return Advice(base.setting, f"Measured again in turns, the best gain was within the noise: {shown}.")
        return Advice(best.setting, f"{statistics.median(ratios):.2f}x as fast, measured again in turns: {shown}.")

    def run(self) -> Advice:
        base = self._baseline()
        self._first_cost = base.cost
        if self._left() > 1.1 * base.cost:
            self._run_again(base)  # Two timings of one setting show the noise.
        times = [timing.seconds for timing in base.timings]
        self.noise = max(LEAST_NOISE, max(times) / min(times) - 1, *(timing.spread for timing in base.timings))
        best = base
        for key, axis in self._space.axes.items():
            start = best
            for ladder in axis(start.setting, start.timings[0]):
                best = self._climb(key, ladder, start, base, best)
                if best is not start:
                    break  # This direction gained, so the opposite one would lose.
        if best is not base:
            advice = self._rematch(base, best)
            if self._settles(advice, base):
                return advice
        return self._use_the_rest(base)

    def _settles(self, advice: Advice, base: Trial) -> bool:
        """Whether a rematch ends the search: it was won, or the budget ended with it."""
        return advice.setting != base.setting or self._left() <= 1

    def _use_the_rest(self, base: Trial) -> Advice:
        """Tries what the search passed over, and times every setting again, until one wins or the budget ends."""
        while True:
            self._estimate_noise(base)
            rivals = [trial for trial in self.trials if trial is not base and not trial.has_failed]
            leader = min(rivals, key=lambda trial: trial.seconds, default=base)
            leads = leader.seconds * (1 + self.noise) < base.seconds
            if leads and self._left() > FEWEST_ROUNDS * (base.cost + leader.cost):
                advice = self._rematch(base, leader)
                if self._settles(advice, base):
                    return advice
                continue
            untried = self._untried(base)
            if not untried and not rivals and self._left() > base.cost:
                return Advice(base.setting, "No other setting runs here.")
            trial = untried[0] if untried else min([base, *rivals], key=lambda each: (len(each.results), each.seconds))
            if self._left() <= 1.2 * (trial.cost or base.cost):
                return Advice(base.setting, self._why_none(leads))
            self._run(trial, min(self._left(), _HUNG * max(self._first_cost, base.cost, trial.cost)))

    def _untried(self, base: Trial) -> list[Trial]:
        """Each ladder's next rung, unless a lower one has failed. The nearest to `base` come first."""
        rungs: list[tuple[int, str, Setting]] = []
        for key, axis in self._space.axes.items():
            for ladder in axis(base.setting, base.timings[0]):
                for height, rung in enumerate(ladder):
                    setting = self._space.changes(base.setting | rung)
                    tried = next((trial for trial in self.trials if trial.setting == setting), None)
                    if tried is None:
                        rungs.append((height, key, setting))
                    if tried is None or not tried.timings:
                        break
        self.unfinished = list(dict.fromkeys(key for height, key, _ in rungs if height == 0))
        return [Trial(setting) for _, _, setting in sorted(rungs, key=lambda rung: rung[0])]

    def _estimate_noise(self, base: Trial) -> None:
        """Lowers the noise as timings add up: to three standard errors of the ratio between two settings."""
        repeated = [[math.log(timing.seconds) for timing in trial.timings] for trial in self.trials]
        variances = [statistics.variance(times) for times in repeated if len(times) > 1]
        if len(base.timings) > FEWEST_ROUNDS:
            self.noise = max(LEAST_NOISE, 3 * math.sqrt(2 * statistics.mean(variances) / len(base.timings)))

    def _why_none(self, one_leads: bool) -> str:
        if one_leads:
            return "The fastest setting could not be confirmed in time. Raise --budget."
        if self.unfinished:
            return "The budget ended before every key was tried. Raise --budget."
        return "The budget is spent, and nothing is faster by more than the noise."
