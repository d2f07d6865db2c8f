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
    settings, is_loss = job.config.eval, job.config.eval.metric == Eval().metric
    if job.state.eval is None:
        if settings.patience or not is_loss:
            raise InputError(
                f"{PATIENCE if settings.patience else 'eval.metric'} is set, and the task's dataset('eval') has no "
                "samples. Give it some, or leave the key out."
            )
    elif not is_loss or predictions.are_scored(job.root.task):
        # The first few samples may not give every score, or may lack what one needs, such as both classes.
        with contextlib.suppress(predictions.ScoreFailed):
            if settings.metric in evaluate(job, most=job.state.eval.batch_size) or callbacks_may_log:
                return
        if settings.metric not in (scores := evaluate(job)) and not callbacks_may_log:
            raise _unknown(settings.metric, scores)


def record(progress: Progress, settings: Eval, scores: dict[str, float | None]) -> bool:
    """Takes in this step's scores, and returns whether they are the best so far."""
    if settings.metric not in scores and progress.best is None and not progress.waited:
        raise _unknown(settings.metric, scores)
    progress.scores, value = scores, scores.get(settings.metric)
    if is_best := settings.cost(value) < settings.cost(progress.best):
        progress.best, progress.best_step = value, progress.step
    # A run's closing evaluation may fall between the regular ones, and then costs a longer run no patience.
    progress.waited = 0 if is_best else progress.waited + (progress.step % (settings.every or 1) == 0)
    return is_best


def out_of_patience(progress: Progress, settings: Eval) -> tuple[str, str] | None:
    """The key that ends the run and the reason, once it has waited long enough for a new best."""
    if settings.patience is None or progress.waited < settings.patience:
        return None
    return PATIENCE, f"no new best {settings.metric} in {progress.waited} evaluation(s)"


def describe(progress: Progress, settings: Eval) -> str | None:
    """The summary's line for the best score, unless that is the last one."""
    if progress.best_step in (None, progress.step):
        return None
    return f"{settings.metric} {text.number(progress.best)}, at step {progress.best_step:,}"
