"""The rules for going on from a checkpoint, in its run or in a branch, and for starting from its weights."""

import logging
from collections.abc import Mapping
from typing import Any

from gacc.launcher.checkpoint import config_changes, user_state
from gacc.launcher.checkpoint.config_changes import Changes, listed
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.state import TrainState
from gacc.launcher.config import saved as saved_config
from gacc.launcher.config.load import flatten
from gacc.launcher.config.schema import TASK_SETTINGS, Checkpoint
from gacc.launcher.data.stream import Stream
from gacc.launcher.errors import InputError

log = logging.getLogger(__name__)

_ORDER_KEYS = ("seed", "data.shuffle")
_SCALE_KEYS = ("precision", "scaler._target_", "scaler.scale")
_START_KEYS = ("checkpoint.init_from", "checkpoint.init_moments", *TASK_SETTINGS.start_keys)
_METRIC_KEYS = ("eval.metric", "eval.mode")


def resume(state: TrainState, reader: Reader, steps: int, allow_new_data: bool) -> None:
    """Loads the whole state, or refuses a config that cannot go on from it. `steps` is the run's length now."""
    saved = reader.manifest
    progress = state.progress
    changes = config_changes.between(saved.config, state.config)
    _require_moments(state, reader)
    if steps < progress.step:
        raise InputError(
            f"This run has made {progress.step} updates, and the config asks for {steps}. "
            "Change it back, or start a new run from these weights with checkpoint.init_from and another run.dir."
        )
    other_data = _resume_data(state, reader, changes, allow_new_data)
    state.load(reader, moments=True, exact=True)

    other_eval = _eval_data_changes(state, saved, changes)
    other_best = other_eval or listed(changes, _METRIC_KEYS)
    if other_best:
        progress.forget_best()
    if progress.stopped and not _still_stopped(state, saved):
        progress.forget_stop()
    if steps == progress.step or progress.stopped:
        _refuse_idle_changes(state, changes, other_data, other_eval)

    if not listed(changes, _SCALE_KEYS):
        state.load_scaler(saved)
    if "optimizer._target_" not in changes:
        state.load_optimizer(saved)
    user_state.load_callbacks(state.callbacks, _callback_states(saved, state.config))

    if other_best:
        what = "evaluation data" if other_eval else "metric"
        log.warning("The %s has changed (%s), so the best score starts again.", what, "; ".join(other_best))
    if other_eval:
        progress.scores = {}
        progress.scored_from = progress.step + 1
    if state.ema is None and "ema" in saved.states:
        log.warning("ema.decay is null, so later checkpoints go without the moving average that this one has.")
    _log_changes(changes, other_data)


def branch(state: TrainState, reader: Reader, steps: int) -> None:
    """Loads the whole state of a trunk's checkpoint. The data may be other, and the best score starts again."""
    progress = state.progress
    init = state.config["checkpoint"]["init_from"]
    if init not in (None, reader.manifest.config["checkpoint"]["init_from"]):
        raise InputError(f"checkpoint.branch_from and checkpoint.init_from={init} both give weights. Keep one.")
    if steps <= progress.step:
        raise InputError(
            f"The branch starts after update {progress.step}, and the config asks for {steps} in all. "
            f"The trunk's updates count, so set train.steps above {progress.step}."
        )
    progress.forget_best()
    progress.forget_stop()
    resume(state, reader, steps, allow_new_data=True)
    progress.scored_from = progress.step + 1


def init_from(state: TrainState, reader: Reader, settings: Checkpoint) -> None:
    """Loads another run's weights into a new run, and its moments if `settings` ask for them."""
    if settings.init_moments:
        _require_moments(state, reader)
        if settings.init_step_count:
            state.progress.inherited_steps = reader.manifest.progress.step + reader.manifest.progress.inherited_steps
    state.load(reader, moments=settings.init_moments, exact=False)


def _resume_data(state: TrainState, reader: Reader, changes: Changes, allow_new_data: bool) -> list[str]:
    """Puts a stream back in its place. Returns what has changed in the data or its order, if that is allowed."""
    other_samples = _differences(reader.manifest.data, state.data_identity())
    other_data = listed(changes, _ORDER_KEYS) + other_samples
    if other_data and not allow_new_data:
        raise InputError(
            f"The data or its order is not that of {reader.folder}: {'; '.join(other_data)}. "
            "Change it back, or go on with the new data: in a new run.dir with checkpoint.branch_from, "
            "or in this one with checkpoint.allow_new_data=true."
        )
    samples = state.train.samples
    if isinstance(samples, Stream):
        place = None if other_samples else reader.manifest.states["stream"]
        user_state.place_stream(samples, place, state.progress.position, allow_new_data)
    return other_data


def _eval_data_changes(state: TrainState, saved: Manifest, changes: Changes) -> list[str]:
    if saved.eval_data:
        return _differences(saved.eval_data, state.eval_identity())
    # An older checkpoint records nothing of its evaluation data, so only the keys that name it can tell.
    return listed(changes, TASK_SETTINGS.eval_keys)


def _log_changes(changes: Changes, other_data: list[str]) -> None:
    if other_data:
        log.info("The data has changed since the checkpoint: %s", "; ".join(other_data))
    for key, change in changes.items():
        log.info("Changed since the checkpoint: %s %s", key, change)
        if key in _START_KEYS:
            log.warning("The weights are this run's own, whatever %s is. To start anew, set another run.dir.", key)


def _still_stopped(state: TrainState, saved: Manifest) -> bool:
    """Whether an early stop holds: the patience is still spent, or the callback that asked for it is as it was."""
    key = str(state.progress.stopped_by)
    now = saved_config.value(state.config, key)
    if now is None:
        return False
    if key == "eval.patience":
        return bool(state.progress.waited >= state.config["eval"]["patience"])
    return now == saved_config.value(saved.config, key)


def _callback_states(saved: Manifest, config: Mapping[str, Any]) -> dict[str, str | None]:
    """The saved states, but not for a name that another class has taken since."""
    before = flatten(saved.config.get("callbacks") or {})
    now = flatten(config.get("callbacks") or {})
    replaced = {key.removesuffix("._target_") for key in before if before[key] != now.get(key)}
    return {name: state for name, state in saved.states.get("callbacks", {}).items() if name not in replaced}


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys that both have and that differ, each with its two values."""
    return [f"{key} {before[key]} -> {now[key]}" for key in now if key in before and now[key] != before[key]]


def _require_moments(state: TrainState, reader: Reader) -> None:
    saved = reader.manifest.moments
    wanted = state.moments
    if sorted(saved) != sorted(wanted):
        raise InputError(
            f"{reader.folder} holds the optimizer state {saved}, and this optimizer keeps {wanted}. Use the same "
            "kind of optimizer, or take only the weights: checkpoint.init_from without checkpoint.init_moments."
        )
    if not state.optimizer.moments:
        return
    for name, own in state.shard.moments.items():
        kept = reader.moments_of(name)
        if kept and sorted(kept) != sorted(own):
            raise InputError(
                f"{reader.folder} holds the optimizer state {kept} for {name}, and this optimizer keeps {list(own)} "
                "for it. Change optimizer.adamw back, or take only the weights, with checkpoint.init_from."
            )


def _refuse_idle_changes(state: TrainState, changes: Changes, other_data: list[str], other_eval: list[str]) -> None:
    """Refuses new settings for a finished run, whose old results would pass for theirs."""
    progress = state.progress
    keys = config_changes.affecting_results(changes)
    if state.eval is not None and progress.evaluated != progress.step:  # The last evaluation failed: allow a fix.
        keys = [key for key in keys if not key.startswith(("task.", *TASK_SETTINGS.eval_keys))]
        other_eval = []
    idle = listed(changes, keys)
    if not idle:
        idle = other_data + [f"eval {each}" for each in other_eval]
    if not idle:
        return
    if progress.stopped_by:
        end = f"was ended by {progress.stopped_by}"
        fix = f"change {progress.stopped_by}"
    else:
        end = f"has made all its {progress.step} updates"
        fix = "ask for more updates"
    raise InputError(
        f"The run in {state.config['run']['dir']} {end}, so this would change nothing: {'; '.join(idle)}. "
        f"Set another run.dir, {fix}, or score it with `gacc eval`."
    )
