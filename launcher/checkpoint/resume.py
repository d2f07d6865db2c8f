"""Going on from a checkpoint, or starting from another run's weights."""

import copy
import logging
from collections.abc import Sized
from pathlib import Path
from typing import Any

from gacc.launcher import run_layout
from gacc.launcher.assemble import Job, assemble
from gacc.launcher.checkpoint import shelf, state
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.cluster.world import World
from gacc.launcher.config.load import to_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.model.agreement import flatten
from gacc.launcher.progress import Progress
from gacc.launcher.strategies.scaler import DynamicScaler, StaticScaler
from gacc.launcher.task import has_method

log = logging.getLogger(__name__)

_ORDER_KEYS = ("seed", "data.shuffle")
_SCALE_KEYS = ("precision", "scaler._target_", "scaler.scale")
_START_KEYS = ("checkpoint.init_from", "checkpoint.init_moments", "model.pretrained")
_RESULT_KEYS = ("task.", "model.", "data.", "optimizer.", "schedule.", "batch.", "clip.", "seed", "checkpoint.init_")
_DATA_PLACES = ("data.path", "data.format", "data.encoding", "data.tokenizer", "data.cache_dir", "data.workers")
"""Keys that say where the data is. Whether it is other data, its fingerprint and the task's signature say."""
_ELSE = "Change it back, or start a new run from these weights with checkpoint.init_from and another run.dir."


def _identity(task: Any, samples: Sized, method: str) -> dict[str, Any]:
    fingerprint = {"fingerprint": str(getattr(task, method)())} if has_method(task, method) else {}
    return {"samples": len(samples)} | fingerprint


def data_identity(job: Job) -> dict[str, Any]:
    return _identity(job.root.task, job.train.samples, "fingerprint")


def eval_identity(job: Job) -> dict[str, Any]:
    return {"samples": 0} if job.eval is None else _identity(job.root.task, job.eval.samples, "eval_fingerprint")


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{key} {before[key]} -> {now[key]}" for key in now if now[key] != before.get(key, now[key])]


def _data_differences(job: Job, saved: Manifest, changes: dict[str, str]) -> list[str]:
    order = [f"{key} {changes[key]}" for key in _ORDER_KEYS if key in changes]
    return order + _differences(saved.data, data_identity(job))


def _eval_differences(job: Job, saved: Manifest, changes: dict[str, str]) -> list[str]:
    if not saved.eval_data and "data.eval_path" in changes:  # The checkpoint knows its data only by this name.
        return [f"data.eval_path {changes['data.eval_path']}"]
    return _differences(saved.eval_data, eval_identity(job))


def _changes_results(key: str, changes: dict[str, str]) -> bool:
    """Whether a changed key alters training. A task's copy of `model` or `data` counts under that node's name."""
    is_copy = key.startswith("task.") and changes.get(key.removeprefix("task.")) == changes[key] and key.count(".") > 1
    return key.startswith(_RESULT_KEYS) and key not in _DATA_PLACES and not is_copy


def strategy_states(job: Job) -> dict[str, Any]:
    owners: dict[str, Any] = {"scaler": job.loop.scaler, "optimizer": job.loop.optimizer}
    states = {name: owner.state_dict() for name, owner in owners.items() if hasattr(owner, "state_dict")}
    return {"scale": job.loop.scaler.scale} | states


def _changes(saved: Manifest, config: Config) -> dict[str, str]:
    before, after = flatten(saved.config), flatten(to_dict(config))
    return {
        key: f"{before.get(key)} -> {after.get(key)}"
        for key in after | before
        if str(before.get(key)) != str(after.get(key))
        and not key.startswith(("run.", "slurm."))
        and not key.endswith("._inherited_")
        # A key that an older gacc did not have is no change.
        and (key in before or key.startswith(("task.", "optimizer.")))
    }


def _require_moments(job: Job, reader: Reader) -> None:
    saved, wanted = reader.manifest.moments, list(job.loop.optimizer.moments)
    if sorted(saved) != sorted(wanted):
        raise InputError(
            f"{reader.folder} holds the optimizer state {saved}, and this optimizer keeps {wanted}. Use the same "
            "kind of optimizer, or take only the weights: checkpoint.init_from without checkpoint.init_moments."
        )


def _refuse_what_cannot_change(job: Job, reader: Reader, changes: dict[str, str]) -> None:
    saved = reader.manifest
    _require_moments(job, reader)
    if job.steps < saved.progress.step:
        raise InputError(
            f"This run has made {saved.progress.step} updates, and the config asks for {job.steps}. {_ELSE}"
        )
    differences = _data_differences(job, saved, changes)
    if differences and not job.config.checkpoint.allow_new_data:
        raise InputError(
            f"The data or its order is not that of {reader.folder}: {'; '.join(differences)}. "
            "Change it back, or go on with the new data with checkpoint.allow_new_data=true."
        )


def _refuse_idle_changes(job: Job, saved: Manifest, changes: dict[str, str]) -> None:
    """Refuses new settings for a finished run, whose old results would pass for theirs."""
    if job.steps > saved.progress.step:
        return
    keys = [key for key in changes if _changes_results(key, changes)]
    other_data = _data_differences(job, saved, changes)
    if job.eval is not None and saved.progress.evaluated != job.steps:  # The last evaluation failed, and is mended.
        keys = [key for key in keys if not key.startswith(("task.", "data.eval_path"))]
    else:
        other_data += [f"eval {each}" for each in _eval_differences(job, saved, changes)]
    if idle := [f"{key} {changes[key]}" for key in keys] or other_data:
        raise InputError(
            f"The run in {job.config.run.dir} has made all its {job.steps} updates, so this would change nothing: "
            f"{'; '.join(idle)}. Set another run.dir, ask for more updates, or score it with `gacc eval`."
        )


def _restore_strategies(job: Job, saved: Manifest, changes: dict[str, str]) -> None:
    scaler: Any = job.loop.scaler
    optimizer: Any = job.loop.optimizer
    if not any(key in changes for key in _SCALE_KEYS):
        if "scaler" in saved.states and hasattr(scaler, "load_state_dict"):
            scaler.load_state_dict(saved.states["scaler"])
        elif not isinstance(scaler, StaticScaler | DynamicScaler):
            scaler.scale = saved.states["scale"]
    if "optimizer" in saved.states and "optimizer._target_" not in changes:
        optimizer.load_state_dict(saved.states["optimizer"])


def _resume(config: Config, world: World, reader: Reader) -> tuple[Job, Progress]:
    saved = reader.manifest
    progress = copy.deepcopy(saved.progress)
    job = assemble(config, world, progress, saved.batch_size)
    changes = _changes(saved, config)
    _refuse_what_cannot_change(job, reader, changes)
    state.load(job, reader, moments=True, exact=True)
    _refuse_idle_changes(job, saved, changes)
    _restore_strategies(job, saved, changes)
    if other := _eval_differences(job, saved, changes):
        log.warning("The evaluation data has changed (%s), so the best score starts again.", "; ".join(other))
        progress.best, progress.scores, progress.scored_from = None, {}, progress.step + 1
    job.summary["resumed"] = f"from {reader.folder.name}"
    for key, change in changes.items():
        log.info("Changed since the checkpoint: %s %s", key, change)
        if key in _START_KEYS:
            log.warning("The weights are this run's own, whatever %s is. To start anew, set another run.dir.", key)
    return job, progress


def _begin(config: Config, world: World) -> tuple[Job, Progress]:
    settings, progress = config.checkpoint, Progress()
    if settings.init_from is None:
        return assemble(config, world), progress
    reader = shelf.open_path(Path(settings.init_from), "checkpoint.init_from=", world)
    job = assemble(config, world)
    if settings.init_moments:
        _require_moments(job, reader)
        if settings.init_step_count:
            progress.inherited_steps = reader.manifest.progress.step + reader.manifest.progress.inherited_steps
    state.load(job, reader, moments=settings.init_moments, exact=False)
    job.summary["starts from"] = str(reader.folder)
    return job, progress


def prepare(config: Config, world: World, run: Path) -> tuple[Job, Progress]:
    """The job, in the state that it trains from. The folder is changed only once that has worked."""
    checkpoints = world.share(run_layout.checkpoints(run))
    reader = shelf.newest_sound(checkpoints, world) if checkpoints else None
    job, progress = _begin(config, world) if reader is None else _resume(config, world, reader)
    job.loop.inherited_steps = progress.inherited_steps
    if world.rank == 0:
        shelf.tidy(run, reader.folder if reader else None)
    world.gather(None)
    return job, progress
