"""Fitting a schedule's warm-up to the run. Nothing here imports torch."""

import math

from gacc.launcher.assembly.sizes import total_steps
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.config import checks, schema
from gacc.launcher.errors import InputError

_WARMUP = "warmup_steps"
_SHORTEST_DECAY = 2
"""A decay's first update has the peak rate, so the rate does not fall in a shorter one."""


def fit_schedule(config: schema.Config, steps: int, saved: Manifest | None = None) -> schema.Config:
    """The config with the schedule that a run of `steps` updates takes, going on from `saved` if that is given.

    A shipped recipe's warm-up is cut to fit, and a `warmup_ratio` becomes updates. Both keep that length if the run is
    made longer later. A warm-up that the user set is refused if it does not fit, unless the checkpoint's run had it.
    """
    schedule = config.schedule
    if isinstance(schedule, schema.Constant) and schedule.warmup_ratio is not None:
        schedule = _by_ratio(schedule, schedule.warmup_ratio, steps, saved)
    elif _WARMUP in schedule.inherited:
        schedule = _fitted(schedule, steps) if saved is None else _continued(schedule, steps, saved)
    checks.check_decay(schedule, steps)
    if saved is None or not _goes_on(schedule, steps, saved):
        checks.check_warmup(schedule, steps)
    return config.override({"schedule": schedule})


def describe_schedule(config: schema.Config) -> dict[str, str]:
    """The summary's line for a config that `fit_schedule` gave."""
    warmup = getattr(config.schedule, _WARMUP, 0)
    return {"warm-up": f"{warmup} update(s)"} if warmup else {}


def _by_ratio(schedule: schema.Constant, ratio: float, steps: int, saved: Manifest | None) -> schema.Schedule:
    """Rounds up, as `transformers` does, though never so far that a decay has no update left."""
    most = checks.longest_warmup(schedule, steps)
    warmup = math.ceil(steps * ratio)
    if isinstance(schedule, schema.Linear):
        warmup = min(warmup, steps - 1)
    before = {} if saved is None else saved.config["schedule"]
    if before.get("warmup_ratio") == ratio and before.get(_WARMUP, math.inf) <= most:
        warmup = before[_WARMUP]
    if 0 <= most < warmup:
        raise InputError(
            f"schedule.warmup_ratio={ratio:g} takes {warmup} of the run's {steps} updates, and the decay leaves "
            f"{most}. Lower it, or shorten schedule.decay_steps."
        )
    inherited = tuple(dict.fromkeys((*schedule.inherited, _WARMUP)))  # The saved config does not pass for the user's.
    return schedule.model_copy(update={_WARMUP: warmup, "inherited": inherited})


def _fitted(schedule: schema.Schedule, steps: int) -> schema.Schedule:
    """Cuts the warm-up to a third of the run, and to what a WSD decay leaves."""
    room = steps // 3
    if isinstance(schedule, schema.Wsd):
        schedule = _with_a_decay(schedule, steps)
        room = min(room, max(steps - schedule.decay_length(steps), 0))
    return _with_warmup_up_to(schedule, room)


def _continued(schedule: schema.Schedule, steps: int, saved: Manifest) -> schema.Schedule:
    """Keeps the warm-up that the checkpoint's run had, unless the run is now too short for it."""
    before = saved.config["schedule"]
    if not isinstance(before.get(_WARMUP), int):
        return _fitted(schedule, steps)
    schedule = _with_warmup_up_to(schedule, before[_WARMUP])
    if isinstance(schedule, schema.Wsd) and before.get("decay_steps"):
        schedule = _with_a_decay(schedule, steps)
    if _goes_on(schedule, steps, saved) or getattr(schedule, _WARMUP) <= checks.longest_warmup(schedule, steps):
        return schedule
    return _fitted(schedule, steps)


def _goes_on(schedule: schema.Schedule, steps: int, saved: Manifest) -> bool:
    """Whether the checkpoint's run had this warm-up, and was no longer."""
    if getattr(schedule, _WARMUP, None) != saved.config["schedule"].get(_WARMUP):
        return False
    train = schema.Train(**saved.config["train"])
    return steps >= total_steps(train, saved.data.get("samples"), saved.batch_size, saved.progress)


def _with_warmup_up_to(schedule: schema.Schedule, most: int) -> schema.Schedule:
    return schedule.model_copy(update={_WARMUP: min(getattr(schedule, _WARMUP), most)})


def _with_a_decay(schedule: schema.Wsd, steps: int) -> schema.Wsd:
    """Lengthens the default decay of a run so short that the rate would never fall."""
    if schedule.decay_steps is not None or schedule.decay_length(steps) >= _SHORTEST_DECAY:
        return schedule
    return schedule.model_copy(update={"decay_steps": min(_SHORTEST_DECAY, steps)})
