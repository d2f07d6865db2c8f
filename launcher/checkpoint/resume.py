"""The rules for going on from a checkpoint, in its run or in a branch, and for starting from its weights."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from gacc.launcher.checkpoint import user_state
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.state import TrainState
from gacc.launcher.config.keys import collections
from gacc.launcher.config.load import flatten, with_defaults
from gacc.launcher.config.schema import TASK_SETTINGS, Checkpoint
from gacc.launcher.data.stream import Stream
from gacc.launcher.errors import InputError

log = logging.getLogger(__name__)

_ORDER_KEYS = ("seed", "data.shuffle")
_SCALE_KEYS = ("precision", "scaler._target_", "scaler.scale")
_START_KEYS = ("checkpoint.init_from", "checkpoint.init_moments", *TASK_SETTINGS.start_keys)
_METRIC_KEYS = ("eval.metric", "eval.mode")
_RESULT_KEYS = (
    "task.",
    "model.",
    "data.",
    "lora.",
    "optimizer.",
    "schedule.",
    "batch.",
    "clip.",
    "ema.",
    "seed",
    "checkpoint.init_",
)
_HARMLESS_KEYS = ("data.workers", *TASK_SETTINGS.location_keys, *TASK_SETTINGS.speed_keys)

Changes = Mapping[str, str]
"""Each key that differs from the checkpoint's, with its two values as text."""


def resume(state: TrainState, reader: Reader, steps: int, allow_new_data: bool) -> None:
    """Loads the whole state, or refuses a config that cannot go on from it. `steps` is the run's length now."""
    saved, progress = reader.manifest, state.progress
    changes = _changes(saved.config, state.config)
    _require_moments(state, reader)
    if steps < progress.step:
        raise InputError(
            f"This run has made {progress.step} updates, and the config asks for {steps}. "
            "Change it back, or start a new run from these weights with checkpoint.init_from and another run.dir."
        )
    other_data = _listed(changes, _ORDER_KEYS) + _differences(saved.data, state.data_identity())
    if other_data and not allow_new_data:
        raise InputError(
            f"The data or its order is not that of {reader.folder}: {'; '.join(other_data)}. "
            "Change it back, or go on with the new data: in a new run.dir with checkpoint.branch_from, "
            "or in this one with checkpoint.allow_new_data=true."
        )
    if isinstance(stream := state.train.samples, Stream):
        place = None if _differences(saved.data, state.data_identity()) else saved.states["stream"]
        user_state.place_stream(stream, place, progress.position, allow_new_data)
    state.load(reader, moments=True, exact=True)
    # A checkpoint that records nothing of its evaluation data knows it only by the keys that name it.
    renamed = [] if saved.eval_data else _listed(changes, TASK_SETTINGS.eval_keys)
    other_eval = renamed or _differences(saved.eval_data, state.eval_identity())
    if other_best := other_eval or _listed(changes, _METRIC_KEYS):
        progress.forget_best()
    if progress.stopped and not _still_stopped(state, saved):
        progress.stopped = progress.stopped_by = None
    if steps == progress.step or progress.stopped:
        _refuse_idle_changes(state, changes, other_data, other_eval)
    state.load_strategies(saved, not _listed(changes, _SCALE_KEYS), "optimizer._target_" not in changes)
    user_state.load_callbacks(state.callbacks, _callback_states(saved, state.config))
    if other_best:
        what = "evaluation data" if other_eval else "metric"
        log.warning("The %s has changed (%s), so the best score starts again.", what, "; ".join(other_best))
    if other_eval:
        progress.scores, progress.scored_from = {}, progress.step + 1
    if state.ema is None and "ema" in saved.states:
        log.warning("ema.decay is null, so later checkpoints go without the moving average that this one has.")
    if other_data:
        log.info("The data has changed since the checkpoint: %s", "; ".join(other_data))
    for key, change in changes.items():
        log.info("Changed since the checkpoint: %s %s", key, change)
        if key in _START_KEYS:
            log.warning("The weights are this run's own, whatever %s is. To start anew, set another run.dir.", key)


def branch(state: TrainState, reader: Reader, steps: int) -> None:
    """Loads the whole state of a trunk's checkpoint. The data may be other, and the best score starts again."""
    progress, init = state.progress, state.config["checkpoint"]["init_from"]
    if init not in (None, reader.manifest.config["checkpoint"]["init_from"]):
        raise InputError(f"checkpoint.branch_from and checkpoint.init_from={init} both give weights. Keep one.")
    if steps <= progress.step:
        raise InputError(
            f"The branch starts after update {progress.step}, and the config asks for {steps} in all. "
            f"The trunk's updates count, so set train.steps above {progress.step}."
        )
    progress.forget_best()
    progress.stopped = progress.stopped_by = None
    resume(state, reader, steps, allow_new_data=True)
    progress.scored_from = progress.step + 1


def init_from(state: TrainState, reader: Reader, settings: Checkpoint) -> None:
    """Loads another run's weights into a new run, and its moments if `settings` ask for them."""
    if settings.init_moments:
        _require_moments(state, reader)
        if settings.init_step_count:
            state.progress.inherited_steps = reader.manifest.progress.step + reader.manifest.progress.inherited_steps
    state.load(reader, moments=settings.init_moments, exact=False)


def _still_stopped(state: TrainState, saved: Manifest) -> bool:
    """Whether an early stop holds: the patience is still spent, or the callback that asked for it is as it was."""
    section, _, name = str(state.progress.stopped_by).partition(".")
    before, now = ((config.get(section) or {}).get(name) for config in (saved.config, state.config))
    return now is not None and (state.progress.waited >= now if section == "eval" else before == now)


def _callback_states(saved: Manifest, config: Mapping[str, Any]) -> dict[str, str | None]:
    """The saved states, but not for a name that another class has taken since."""
    before, now = (flatten(each.get("callbacks") or {}) for each in (saved.config, config))
    replaced = {key.removesuffix("._target_") for key in before if before[key] != now.get(key)}
    return {name: state for name, state in saved.states.get("callbacks", {}).items() if name not in replaced}


def _changes(saved: Mapping[str, Any], config: Mapping[str, Any]) -> Changes:
    # A key that an older gacc did not have had its default. A task's copy of it is no change.
    before, after = flatten(with_defaults(dict(saved))), flatten(config)
    copies = {f"task.{key}" for key in after.keys() - flatten(saved).keys()}
    entries = tuple(f"{name}." for name in collections() - {"callbacks"})  # What identifies the data covers a mix's.
    return {
        key: f"{before.get(key)} -> {after.get(key)}"
        for key in after | before
        if str(before.get(key)) != str(after.get(key))
        and not key.removeprefix("task.").startswith(entries)
        and not key.startswith(("run.", "slurm."))
        and not key.endswith("._inherited_")
        and key not in copies
    }


def _listed(changes: Changes, keys: Iterable[str]) -> list[str]:
    return [f"{key} {changes[key]}" for key in keys if key in changes]


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{key} {before[key]} -> {now[key]}" for key in now if now[key] != before.get(key, now[key])]


def _changes_results(key: str, changes: Changes) -> bool:
    """Whether a changed key alters training. A task's copy of `model` or `data` counts under that node's name."""
    is_copy = key.startswith("task.") and changes.get(key.removeprefix("task.")) == changes[key] and key.count(".") > 1
    return key.startswith(_RESULT_KEYS) and key not in _HARMLESS_KEYS and not is_copy


def _require_moments(state: TrainState, reader: Reader) -> None:
    saved, wanted = reader.manifest.moments, state.moments
    if sorted(saved) != sorted(wanted):
        raise InputError(
            f"{reader.folder} holds the optimizer state {saved}, and this optimizer keeps {wanted}. Use the same "
            "kind of optimizer, or take only the weights: checkpoint.init_from without checkpoint.init_moments."
        )
    for name, own in state.shard.moments.items() if state.optimizer.moments else ():
        if (kept := reader.moments_of(name)) and sorted(kept) != sorted(own):
            raise InputError(
                f"{reader.folder} holds the optimizer state {kept} for {name}, and this optimizer keeps {list(own)} "
                "for it. Change optimizer.adamw back, or take only the weights, with checkpoint.init_from."
            )


def _refuse_idle_changes(state: TrainState, changes: Changes, other_data: list[str], other_eval: list[str]) -> None:
    """Refuses new settings for a finished run, whose old results would pass for theirs."""
    keys, step = [key for key in changes if _changes_results(key, changes)], state.progress.step
    if state.eval is not None and state.progress.evaluated != step:  # The last evaluation failed: allow a fix.
        keys, other_eval = [key for key in keys if not key.startswith(("task.", *TASK_SETTINGS.eval_keys))], []
    if idle := _listed(changes, keys) or other_data + [f"eval {each}" for each in other_eval]:
        by = state.progress.stopped_by
        end, more = (f"was ended by {by}", f"change {by}") if by else (f"has made all its {step} updates", None)
        raise InputError(
            f"The run in {state.config['run']['dir']} {end}, so this would change nothing: {'; '.join(idle)}. "
            f"Set another run.dir, {more or 'ask for more updates'}, or score it with `gacc eval`."
        )
