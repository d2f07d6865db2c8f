"""Following `eval.metric`: the best value so far, and the patience that is left."""

import contextlib
from collections.abc import Collection

from gacc.launcher.assembly.job import Job
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config import keys
from gacc.launcher.config.schema import Eval
from gacc.launcher.errors import InputError, SavesFirst
from gacc.launcher.io import text
from gacc.launcher.training import predictions
from gacc.launcher.training.evaluation import evaluate

PATIENCE = "eval.patience"


class UnknownMetric(InputError, SavesFirst):
    """`eval.metric` names no field of an eval row."""


def _unknown(metric: str, fields: Collection[str]) -> UnknownMetric:
    hint = f" Did you mean eval_{metric}?" if f"eval_{metric}" in fields else keys.suggest(metric, fields)
    return UnknownMetric(f"eval.metric={metric} is not a field of the eval rows.{hint} Valid: {', '.join(fields)}.")


def check(job: Job, callbacks_may_log: bool) -> None:
    """Refuses a metric that no row will have, and tries the task's `predict` and `score`, before any training."""
    settings = job.config.eval
    is_default_metric = settings.metric == Eval().metric
    if job.state.eval is None:
        if settings.patience or not is_default_metric:
            key = PATIENCE if settings.patience else "eval.metric"
            raise InputError(
                f"{key} is set, and the task's dataset('eval') has no samples. Give it some, or leave the key out."
            )
        return
    if is_default_metric and not predictions.are_scored(job.root.task):
        return

    # One batch usually settles it. But that may not give every score, or lack what one needs, such as both classes.
    with contextlib.suppress(predictions.ScoreFailed):
        scores = evaluate(job, most=job.state.eval.batch_size)
        if settings.metric in scores or callbacks_may_log:
            return
    scores = evaluate(job)
    if settings.metric not in scores and not callbacks_may_log:
        raise _unknown(settings.metric, scores)


def record(progress: Progress, settings: Eval, scores: dict[str, float | None], is_regular: bool) -> bool:
    """Takes in this step's scores, and returns whether they are the best so far."""
    is_first = progress.best is None and not progress.waited
    if is_first and settings.metric not in scores:
        raise _unknown(settings.metric, scores)
    progress.scores = scores
    value = scores.get(settings.metric)
    if settings.cost(value) < settings.cost(progress.best):
        progress.best = value
        progress.best_step = progress.step
        progress.waited = 0
        return True
    # A run's closing evaluation may fall between the regular ones, and then costs a longer run no patience.
    if is_regular or not (settings.every or settings.per_epoch):
        progress.waited += 1
    return False


def describe(progress: Progress, settings: Eval) -> str | None:
    """The summary's line for the best score, unless that is the last one."""
    if progress.best_step in (None, progress.step):
        return None
    return f"{settings.metric} {text.number(progress.best)}, at step {progress.best_step:,}"
