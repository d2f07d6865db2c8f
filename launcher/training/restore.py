"""Building a job in the state that it trains from: new, resumed, branched, or with another run's weights."""

import logging
from pathlib import Path

from gacc.launcher.assembly import sizes
from gacc.launcher.assembly.job import Job, build_job
from gacc.launcher.checkpoint import base, branch, directory, resume
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.config import schema
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder
from gacc.launcher.strategies.schedule import Wsd
from gacc.launcher.task import has_method

log = logging.getLogger(__name__)


def restore(config: schema.Config, world: World, folder: Path) -> Job:
    """Builds the job. What the folder held is changed only once that has worked."""
    settings, checkpoints = config.checkpoint, world.broadcast_object(run_folder.checkpoints(folder))
    own = other = None
    if checkpoints:
        if settings.branch_from:
            branch.require_origin(settings.branch_from, folder)
        own = directory.newest_intact(checkpoints, world)
    elif settings.branch_from:
        own = branch.start(settings.branch_from, folder, world)
    elif settings.init_from:
        other = directory.open_path(Path(settings.init_from), "checkpoint.init_from=", world)
    frozen = base.of(own or other) if config.lora.rank else None
    reader = own or other
    adapter = reader.manifest.lora if reader else None
    job = build_job(config, world, own.manifest if own else None, blank=own is not None, base=frozen, saved=adapter)
    if own is not None:
        origin, step = world.broadcast_object(run_folder.origin(folder)), own.manifest.progress.step
        if origin:
            job.summary["branch of"] = f"{origin['checkpoint']}, from update {origin['step']:,}"
        if origin.get("step") == step:
            resume.branch(job.state, own, job.steps)
        else:
            resume.resume(job.state, own, job.steps, settings.allow_new_data)
            job.summary["resumed"] = f"from {own.folder.name}"
        _check_decay(job.config.schedule, job.steps, own.manifest)
    elif other is not None:
        resume.init_from(job.state, other, settings)
        job.summary["starts from"] = str(other.folder)
    if world.rank == 0:
        if own is None:
            if run_files.is_ours(folder, folder / run_folder.BRANCH):
                (folder / run_folder.BRANCH).unlink()
            if frozen is not None and job.state.lora is not None:
                with run_files.adding(folder) as draft:
                    base.keep(frozen, job.state.lora.base, draft)
            if has_method(task := job.state.train.task, "keep_source"):
                task.keep_source(with_weights=job.state.lora is None or frozen is not None)
        directory.tidy(folder, own.folder if own and checkpoints else None)
    world.gather(None)
    return job


def _check_decay(schedule: schema.Schedule, steps: int, saved: Manifest) -> None:
    """Refuses a WSD decay that would have had to begin already, and warns of one that is broken off."""
    if not isinstance(schedule, schema.Wsd):
        return
    step, before, earlier = saved.progress.step, saved.config["schedule"], None
    decay = range(Wsd(schedule.warmup_steps, 0, schedule.decay_steps).decay_start(steps), steps)
    if before["_target_"] == schedule.target:
        train = schema.Train(**saved.config["train"])
        end = sizes.total_steps(train, saved.data["samples"], saved.batch_size, saved.progress)
        earlier = range(Wsd(before["warmup_steps"], 0, before["decay_steps"]).decay_start(end), end)
    if decay != earlier and decay.start < step:
        raise InputError(
            f"The decay would begin after update {decay.start} of {steps}, and {step} have been made. Set "
            f"schedule.decay_steps={steps - step} or fewer, raise train.steps, or branch from an earlier checkpoint."
        )
    if earlier and decay != earlier and earlier.start + 1 < step:  # A decay's first update has the peak rate.
        log.warning(
            "The rate has been falling since update %d, and now returns to its peak. For the run that this "
            "config plans, use checkpoint.branch_from with a checkpoint up to that update.",
            earlier.start,
        )
