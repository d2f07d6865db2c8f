"""Building a job in the state that it trains from: new, resumed, branched, or with another run's weights."""

import logging
from pathlib import Path

from gacc.launcher.assembly import sizes
from gacc.launcher.assembly.job import Job, build_job
from gacc.launcher.checkpoint import base, branch, directory, resume
from gacc.launcher.checkpoint.base import Base
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config import load, schema
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder
from gacc.launcher.report import jsonl, samples
from gacc.launcher.strategies.schedule import Wsd
from gacc.launcher.task.abilities import KeepsSource, supports

log = logging.getLogger(__name__)


def restore(config: schema.Config, world: World, folder: Path) -> Job:
    """Builds the job. What the folder held is changed only once that has worked."""
    checkpoints = world.broadcast_object(run_folder.checkpoints(folder))
    own = _own_checkpoint(config.checkpoint, world, folder, checkpoints)
    job = _start(config, world, folder) if own is None else _continue(config, world, folder, own)
    if world.rank == 0:
        resumed_folder = own.folder if own is not None and checkpoints else None
        directory.tidy(folder, resumed_folder)
    world.gather(None)
    return job


def _own_checkpoint(settings: schema.Checkpoint, world: World, folder: Path, checkpoints: list[Path]) -> Reader | None:
    """The checkpoint that the run goes on from: the newest in its folder, or else the one that it branches from."""
    if checkpoints:
        if settings.branch_from:
            branch.require_origin(settings.branch_from, folder)
        return directory.newest_intact(checkpoints, world)
    if settings.branch_from:
        return branch.start(settings.branch_from, folder, world)
    return None


def _frozen_base(config: schema.Config, reader: Reader | None) -> Base | None:
    """Under LoRA, the frozen weights that a checkpoint gives. None if the task gives them."""
    return base.of(reader) if config.lora.rank else None


def _start(config: schema.Config, world: World, folder: Path) -> Job:
    """Builds a new run, with the task's first weights or those of `checkpoint.init_from`."""
    if config.checkpoint.init_from:
        reader = directory.open_path(Path(config.checkpoint.init_from), "checkpoint.init_from=", world)
        frozen = _frozen_base(config, reader)
        moments_from = reader if config.checkpoint.init_moments else None
        job = build_job(config, world, base=frozen, saved=reader.manifest.lora, checkpoint=moments_from)
        resume.init_from(job.state, reader, config.checkpoint)
        job.summary["starts from"] = str(reader.folder)
    else:
        frozen = None
        job = build_job(config, world)
    if world.rank == 0:
        _prepare_new_folder(job, folder, frozen)
    return job


def _prepare_new_folder(job: Job, folder: Path, frozen: Base | None) -> None:
    """Removes the record of a branch that never saved, and copies in what a resume and an export will need."""
    if run_files.is_ours(folder, folder / run_folder.BRANCH):
        (folder / run_folder.BRANCH).unlink()
    if frozen is not None and job.state.lora is not None:
        with run_files.adding(folder) as draft:
            base.keep(frozen, job.state.lora.base, draft)
    task = job.root.task
    if supports(task, KeepsSource):
        task.keep_source(with_weights=job.state.lora is None or frozen is not None)


def _continue(config: schema.Config, world: World, folder: Path, reader: Reader) -> Job:
    """Builds a run that resumes or branches from a checkpoint."""
    saved = reader.manifest
    frozen = _frozen_base(config, reader)
    job = build_job(config, world, saved, blank=True, base=frozen, saved=saved.lora, checkpoint=reader)
    origin = world.broadcast_object(run_folder.origin(folder))
    if origin:
        job.summary["branch of"] = f"{origin['checkpoint']}, from update {origin['step']:,}"
    if origin.get("step") == saved.progress.step:
        resume.branch(job.state, reader, job.steps)
    else:
        resume.resume(job.state, reader, job.steps, config.checkpoint.allow_new_data)
        job.summary["resumed"] = f"from {reader.folder.name}"
    _check_decay(job.config.schedule, job.steps, saved)
    return job


def _check_decay(schedule: schema.Schedule, steps: int, saved: Manifest) -> None:
    """Refuses a WSD decay that would have had to begin already, and warns of one that is broken off."""
    if not isinstance(schedule, schema.Wsd):
        return
    step = saved.progress.step
    decay = _decay(schedule.warmup_steps, schedule.decay_steps, steps)
    earlier_decay = _saved_decay(saved, schedule.target)
    if decay == earlier_decay:
        return
    if decay.start < step:
        raise InputError(
            f"The decay would begin after update {decay.start} of {steps}, and {step} have been made. Set "
            f"schedule.decay_steps={steps - step} or fewer, raise train.steps, or branch from an earlier checkpoint."
        )
    if earlier_decay and earlier_decay.start + 1 < step:  # A decay's first update has the peak rate.
        log.warning(
            "The rate has been falling since update %d, and now returns to its peak. For the run that this "
            "config plans, use checkpoint.branch_from with a checkpoint up to that update.",
            earlier_decay.start,
        )


def _decay(warmup_steps: int, decay_steps: int | None, steps: int) -> range:
    """The updates of a WSD schedule's decay."""
    return range(Wsd(warmup_steps, decay_steps=decay_steps).decay_start(steps), steps)


def _saved_decay(saved: Manifest, target: str) -> range | None:
    """The decay that a checkpoint's run was to have. None if its schedule was not `target`."""
    schedule = saved.config["schedule"]
    if schedule["_target_"] != target:
        return None
    train = schema.Train(**saved.config["train"])
    steps = sizes.total_steps(train, saved.data["samples"], saved.batch_size, saved.progress)
    return _decay(schedule["warmup_steps"], schedule["decay_steps"], steps)


def rewind_logs(config: schema.Config, folder: Path, job: Job) -> None:
    """Writes the run's config, and drops the rows and samples that were logged after the state that `job` has."""
    progress = job.state.progress
    try:
        load.write(config, folder / run_folder.CONFIG)
        if run_folder.origin(folder).get("step") == progress.step:  # A branch has no rows of its own up to its start.
            progress = Progress()
        last_attempt = progress.attempt if job.is_resumed else -1  # `on_start` logs in attempt 0.
        jsonl.rewind(folder, last_attempt, progress.evaluated)
        samples.rewind(folder, progress.evaluated)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Make room, or move the run.") from None
