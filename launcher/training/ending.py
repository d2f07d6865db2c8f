"""Why a run ends, and what it then reports."""

from pathlib import Path

from gacc.launcher.assembly.job import Job
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.cluster.stop import StopReason
from gacc.launcher.data.stream import Ended
from gacc.launcher.errors import BadSample
from gacc.launcher.report.records import Offer, Outcome
from gacc.launcher.task.abilities import traits
from gacc.launcher.training import best


def reason(job: Job) -> StopReason | None:
    """Why the run is over for good, if it is."""
    progress = job.state.progress
    if progress.step == job.steps:
        return StopReason.FINISHED
    if progress.stopped is None:
        return None
    return StopReason.PATIENCE if progress.stopped_by == best.PATIENCE else StopReason.CALLBACK


def stop(progress: Progress, key: str, why: str) -> None:
    """Ends the run for good, on behalf of a config key. The first to ask counts."""
    if progress.stopped is None:
        progress.stopped_by = key
        progress.stopped = f"{key}: {why}"


def check_patience(job: Job) -> None:
    """Ends a run that has waited long enough for a new best score."""
    progress = job.state.progress
    settings = job.config.eval
    if reason(job) is None and settings.patience is not None and progress.waited >= settings.patience:
        stop(progress, best.PATIENCE, f"no new best {settings.metric} in {progress.waited} evaluation(s)")


def stream_too_short(job: Job, error: Ended) -> BadSample:
    return BadSample(
        f"{error} That is enough for {job.state.progress.step:,} of the {job.steps:,} updates, of "
        f"{job.state.train.batch_size:,} samples each. Make it longer or repeat it, or lower train.steps."
    )


def outcome(job: Job, stop_reason: StopReason, folder: Path) -> Outcome:
    progress = job.state.progress
    lines = {}
    if progress.stopped and stop_reason is not StopReason.FINISHED:
        lines["ended by"] = progress.stopped
    best_line = best.describe(progress, job.config.eval)
    if best_line:
        lines["best"] = best_line
    return Outcome(
        progress.step,
        stop_reason.is_final,
        progress.loss,
        progress.scores,
        stop_reason,
        folder=folder,
        best=progress.best,
        lines=lines,
    )


def offers(job: Job) -> frozenset[Offer]:
    found: set[Offer] = set()
    task = traits(job.root.task)
    if task.continues_text:
        found.add("chat" if task.converses else "generate")
    if job.state.lora is not None and not job.state.lora.peft_faults:
        found.add("adapter")
    progress = job.state.progress
    if job.config.checkpoint.keep_best and progress.best is not None and progress.best_step != progress.step:
        found.add("best")
    return frozenset(found)
