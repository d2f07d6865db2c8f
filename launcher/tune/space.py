"""The settings worth measuring for a config, as ladders that lead away from the best so far."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gacc.launcher.config.keys import default_target
from gacc.launcher.config.nodes import Slot
from gacc.launcher.config.schema import Config

FEWEST_TOKENS = 32
"""The lowest `accumulation.micro_tokens` that is tried."""
_KEEP = "sharding.keep_gathered"
_KEEPS = ("none", "backward", "update")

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
"""Gives one key's ladders, from the best setting so far and its timing."""


def overrides(setting: Setting) -> list[str]:
    return [f"{key}={value}" for key, value in setting.items()]


def _ladder(key: str, values: Iterable[int | float | str]) -> Ladder:
    return [{key: value} for value in values]


def _rounded(size: float) -> float:
    return float(f"{size:.2g}")


class Space:
    def __init__(self, config: Config, ranks: int) -> None:
        assert config.batch.size != "auto"
        self._config = config
        self._data_ranks = ranks // config.pipeline.stages
        self._rank_samples = math.ceil(config.batch.size / self._data_ranks)
        self.axes: dict[str, Axis] = {}
        self.left_out: dict[str, str] = {}
        """Why a key is not measured."""

        self._size_key = "accumulation.micro_tokens" if config.accumulation.micro_tokens else "accumulation.micro_batch"
        axes = {
            self._size_key: self._micro_batch,
            "sharding.stage": self._zero_stage,
            _KEEP: self._keep,
            "bucket.size_mb": self._bucket,
            "groups.reduce": self._reduce,
            "groups.broadcast": self._broadcast,
        }
        for key, axis in axes.items():
            reason = self._why_left_out(key)
            if reason is None:
                self.axes[key] = axis
            else:
                self.left_out[key] = reason

    def _why_left_out(self, key: str) -> str | None:
        name = key.partition(".")[0]
        if name != "accumulation" and self._data_ranks == 1:
            return "there is one data-parallel rank"
        section = getattr(self._config, name)
        if isinstance(section, Slot) and section.target != default_target(type(section)):
            return "a class of your own decides it"
        return None

    def _steps(self) -> int:
        """The config's micro-batches for a rank in an update."""
        accumulation = self._config.accumulation
        if accumulation.steps == "auto":
            return math.ceil(self._rank_samples / accumulation.samples)
        return min(accumulation.steps, self._rank_samples)

    def _sizes(self, factor: float) -> Ladder:
        """Micro-batch sizes, each with `factor` times as many accumulation steps as the one before."""
        tokens = self._config.accumulation.micro_tokens
        if tokens:
            limits = (round(tokens / factor**power) for power in range(1, 6))
            return [{self._size_key: limit} for limit in limits if limit >= FEWEST_TOKENS]
        by_size: Setting = {} if self._config.accumulation.steps == "auto" else {"accumulation.steps": "auto"}
        steps = (max(1, round(self._steps() * factor**power)) for power in range(self._rank_samples.bit_length() + 1))
        sizes = list(dict.fromkeys(math.ceil(self._rank_samples / count) for count in steps))
        return [by_size | {"accumulation.micro_batch": size} for size in sizes[1:]]

    def _zero_stages(self) -> range:
        """Stages 2 and 3 go with neither clipping on each rank nor CUDA graphs."""
        return range(4) if self._config.clip.after_reduce and not self._config.cuda_graphs else range(2)

    def _keeping_nothing(self) -> Setting:
        return {_KEEP: "none"} if _KEEP in self.axes and self._config.sharding.keep_gathered != "none" else {}

    def smaller(self) -> Iterator[Setting]:
        """Settings that need ever less memory, for a config that does not fit as it is."""
        sizes = self._sizes(2) if self._size_key in self.axes else []
        lean = self._keeping_nothing()
        if lean and self._config.sharding.stage == 3:
            yield lean
        yield from (lean | size for size in sizes)
        if "sharding.stage" not in self.axes:
            return
        smallest = sizes[-1] if sizes else {}
        for zero_stage in self._zero_stages():
            if zero_stage > self._config.sharding.stage:
                yield lean | smallest | {"sharding.stage": zero_stage}

    def _micro_batch(self, best: Setting, timing: Timing) -> list[Ladder]:
        if self._size_key in best:  # The larger ones did not fit.
            return []
        if timing.has_batch_norm:
            self.left_out[self._size_key] = "the model has BatchNorm, whose result it changes"
            return []
        larger = self._sizes(0.5)
        smaller = self._sizes(2)
        if self._config.accumulation.micro_tokens and timing.tokens:  # A limit that no micro-batch meets is idle.
            larger = [each for each in larger if int(each[self._size_key]) < 2 * timing.tokens]
            smaller = [each for each in smaller if int(each[self._size_key]) < timing.tokens]
        return [larger, smaller]

    def _zero_stage(self, best: Setting, timing: Timing) -> list[Ladder]:
        if "sharding.stage" in best:
            return []
        now = self._config.sharding.stage
        zero_stages = self._zero_stages()
        lean = self._keeping_nothing() if now == 3 else {}  # Or the run that is advised would warn of an idle key.
        lower = [{"sharding.stage": zero_stage} | lean for zero_stage in reversed(zero_stages[:now])]
        higher = [{"sharding.stage": zero_stage} | lean for zero_stage in zero_stages[now + 1 :]]
        return [lower, higher]

    def _keep(self, best: Setting, timing: Timing) -> list[Ladder]:
        sharding = self._config.sharding
        if best.get("sharding.stage", sharding.stage) != 3 or sharding.group_size == 1:
            return []
        size = best.get("accumulation.micro_batch")
        steps = math.ceil(self._rank_samples / int(size)) if size else self._steps()
        has_one_backward = steps == 1 and not self._config.accumulation.micro_tokens
        keeps = _KEEPS[:2] if has_one_backward else _KEEPS  # With one backward, `update` is the same as `backward`.
        now = min(_KEEPS.index(str(best.get(_KEEP, sharding.keep_gathered))), len(keeps) - 1)
        return [_ladder(_KEEP, keeps[now + 1 :]), _ladder(_KEEP, reversed(keeps[:now]))]

    def _bucket(self, best: Setting, timing: Timing) -> list[Ladder]:
        now = self._config.bucket.size_mb
        larger = []
        smaller = []
        for factor in (4, 16):
            if now * factor / 4 < timing.gradient_mb:  # The rung before it does not yet hold the whole gradient.
                larger.append(_rounded(now * factor))
            size = min(now, timing.gradient_mb) / factor
            if size >= 0.1:
                smaller.append(_rounded(size))
        return [_ladder("bucket.size_mb", larger), _ladder("bucket.size_mb", smaller)]

    def _counts(self, key: str, now: int, timing: Timing) -> list[Ladder]:
        """Fewer and more communicators. More than there are buckets would be idle."""
        counts = [count for count in (1, 2, 4, 8) if count <= timing.buckets]
        fewer = [count for count in reversed(counts) if count < min(now, timing.buckets)]
        more = [count for count in counts if count > now]
        return [_ladder(key, fewer), _ladder(key, more)]

    def _reduce(self, best: Setting, timing: Timing) -> list[Ladder]:
        return self._counts("groups.reduce", self._config.groups.reduce, timing)

    def _broadcast(self, best: Setting, timing: Timing) -> list[Ladder]:
        if best.get("sharding.stage", self._config.sharding.stage) == 0 or self._config.sharding.group_size == 1:
            return []  # No weights travel.
        return self._counts("groups.broadcast", self._config.groups.broadcast, timing)
