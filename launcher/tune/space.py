"""The settings worth measuring for a config, as ladders that lead away from the best so far."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gacc.launcher.config.keys import default_target
from gacc.launcher.config.nodes import Slot
from gacc.launcher.config.schema import Config

FEWEST_TOKENS = 32
_KEEP, _KEEPS = "sharding.keep_gathered", ("none", "backward", "update")

Setting = dict[str, int | float | str]
"""Overrides, by key. The empty one is the config as it was given."""
Ladder = list[Setting]
"""Ever larger steps in one direction. A rung is measured only if the one before it did well."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median update."""
    spread: float = 0.0
    """The uncertainty of that, as a share of it."""
    peak_bytes: int = 0
    buckets: int = 1
    gradient_mb: float = 0.0
    tokens: int = 0
    """The most tokens that a rank had in an update."""
    has_batch_norm: bool = False


Axis = Callable[[Setting, Timing], list[Ladder]]


def overrides(setting: Setting) -> list[str]:
    return [f"{key}={value}" for key, value in setting.items()]


class Space:
    def __init__(self, config: Config, ranks: int) -> None:
        assert config.batch.size != "auto"
        self._config = config
        self._data = ranks // config.pipeline.stages
        self._share = math.ceil(config.batch.size / self._data)
        self.axes: dict[str, Axis] = {}
        self.left_out: dict[str, str] = {}
        """Why a key is not measured."""

        self._size_key = "accumulation.micro_tokens" if config.accumulation.micro_tokens else "accumulation.micro_batch"
        alone = "there is one data-parallel rank" if self._data == 1 else None
        for key, axis in {
            self._size_key: self._micro,
            "sharding.stage": self._stage,
            _KEEP: self._keep,
            "bucket.size_mb": self._bucket,
            "groups.reduce": self._reduce,
            "groups.broadcast": self._broadcast,
        }.items():
            section = getattr(config, name := key.partition(".")[0])
            is_own = isinstance(section, Slot) and section.target != default_target(type(section))
            reason = (name != "accumulation" and alone) or (is_own and "a class of your own decides it")
            if reason:
                self.left_out[key] = reason
            else:
                self.axes[key] = axis

    def _steps(self) -> int:
        steps = self._config.accumulation.steps
        return (
            math.ceil(self._share / self._config.accumulation.samples) if steps == "auto" else min(steps, self._share)
        )

    def _sizes(self, factor: float) -> Ladder:
        """Micro-batch sizes, each with `factor` times as many accumulation steps as the one before."""
        if tokens := self._config.accumulation.micro_tokens:
            limits = (round(tokens / factor**power) for power in range(1, 6))
            return [{self._size_key: limit} for limit in limits if limit >= FEWEST_TOKENS]
        by_size: Setting = {} if self._config.accumulation.steps == "auto" else {"accumulation.steps": "auto"}
        steps = (max(1, round(self._steps() * factor**power)) for power in range(self._share.bit_length() + 1))
        sizes = list(dict.fromkeys(math.ceil(self._share / count) for count in steps))
        return [by_size | {"accumulation.micro_batch": size} for size in sizes[1:]]

    def _stages(self) -> range:
        return range(4 if self._config.clip.after_reduce and not self._config.cuda_graphs else 2)

    def _keeping_nothing(self) -> Setting:
        return {_KEEP: "none"} if _KEEP in self.axes and self._config.sharding.keep_gathered != "none" else {}

    def smaller(self) -> Iterator[Setting]:
        """Settings that need ever less memory, for a config that does not fit as it is."""
        sizes = self._sizes(2) if self._size_key in self.axes else []
        lean = self._keeping_nothing()
        if lean and self._config.sharding.stage == 3:
            yield lean
        yield from (lean | size for size in sizes)
        for stage in self._stages() if "sharding.stage" in self.axes else ():
            if stage > self._config.sharding.stage:
                yield lean | (sizes[-1] if sizes else {}) | {"sharding.stage": stage}

    def _micro(self, best: Setting, timing: Timing) -> list[Ladder]:
        if self._size_key in best:  # The larger ones did not fit.
            return []
        if timing.has_batch_norm:
            self.left_out[self._size_key] = "the model has BatchNorm, whose result it changes"
            return []
        larger, smaller = self._sizes(0.5), self._sizes(2)
        if self._config.accumulation.micro_tokens and timing.tokens:  # A limit that no micro-batch meets is idle.
            larger = [each for each in larger if int(each[self._size_key]) < 2 * timing.tokens]
            smaller = [each for each in smaller if int(each[self._size_key]) < timing.tokens]
        return [larger, smaller]

    def _stage(self, best: Setting, timing: Timing) -> list[Ladder]:
        if "sharding.stage" in best:
            return []
        now, stages = self._config.sharding.stage, self._stages()
        lean = self._keeping_nothing() if now == 3 else {}  # Or the run that is advised would warn of an idle key.
        ladders = stages[:now][::-1], stages[now + 1 :]
        return [[{"sharding.stage": stage} | lean for stage in ladder] for ladder in ladders]

    def _keep(self, best: Setting, timing: Timing) -> list[Ladder]:
        sharding = self._config.sharding
        if best.get("sharding.stage", sharding.stage) != 3 or sharding.group_size == 1:
            return []
        size = best.get("accumulation.micro_batch")
        steps = math.ceil(self._share / int(size)) if size else self._steps()
        alike = steps == 1 and not self._config.accumulation.micro_tokens  # One backward is then the whole update.
        keeps = _KEEPS[:2] if alike else _KEEPS
        now = min(_KEEPS.index(str(best.get(_KEEP, sharding.keep_gathered))), len(keeps) - 1)
        return [[{_KEEP: keep} for keep in ladder] for ladder in (keeps[now + 1 :], keeps[:now][::-1])]

    def _bucket(self, best: Setting, timing: Timing) -> list[Ladder]:
        now, whole = self._config.bucket.size_mb, timing.gradient_mb
        larger = [now * factor for factor in (4, 16) if now * factor / 4 < whole]
        smaller = [size for factor in (4, 16) if (size := min(now, whole) / factor) >= 0.1]
        return [[{"bucket.size_mb": float(f"{size:.2g}")} for size in ladder] for ladder in (larger, smaller)]

    def _counts(self, key: str, now: int, timing: Timing) -> list[Ladder]:
        counts = [count for count in (1, 2, 4, 8) if count <= timing.buckets]
        return [[{key: n} for n in counts[::-1] if n < min(now, timing.buckets)], [{key: n} for n in counts if n > now]]

    def _reduce(self, best: Setting, timing: Timing) -> list[Ladder]:
        return self._counts("groups.reduce", self._config.groups.reduce, timing)

    def _broadcast(self, best: Setting, timing: Timing) -> list[Ladder]:
        if best.get("sharding.stage", self._config.sharding.stage) == 0 or self._config.sharding.group_size == 1:
            return []  # No weights travel.
        return self._counts("groups.broadcast", self._config.groups.broadcast, timing)
