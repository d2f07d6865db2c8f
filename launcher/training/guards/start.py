"""The guards around a run's first update, and when each of them runs."""

import contextlib
import logging
from collections.abc import Collection, Sequence

from torch import nn

from gacc.launcher.assembly.job import Job
from gacc.launcher.data.loader import BatchLoader, MicroBatch
from gacc.launcher.model import batch_norm, dropout, modes, peft_limits
from gacc.launcher.task import Task, takes
from gacc.launcher.training.guards import findings
from gacc.launcher.training.guards.averaging import LossGuard
from gacc.launcher.training.guards.randomness import COUPLED, unseeded

log = logging.getLogger(__name__)


class StartGuards:
    """Every rank makes the same calls."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._loss_guard: LossGuard | None = None
        self._has_attempted = False
        self._has_applied = False

    def before_training(self) -> None:
        """Runs before the first attempt of a new run."""
        job = self._job
        loader = job.state.train
        messages = [_batch_norm_in_split_batch(job)]
        if job.world.rank == 0:
            messages.append(_randomness_beyond_seeds(loader))
        messages.append(_score_without_predict(loader.task))
        findings.warn(job.world, messages)
        self._loss_guard = LossGuard(job)

    def after_step(self, micro_batches: Sequence[MicroBatch], applied: bool, used: Collection[str]) -> None:
        """Runs after each attempt's step, before the callbacks. `used` names the parameters that got a gradient."""
        job = self._job
        if self._loss_guard is not None:
            self._loss_guard.check(micro_batches)
            self._loss_guard = None
        if applied and not self._has_applied:
            self._has_applied = True
            findings.warn(job.world, [_teacher_in_training_mode(job.root.model, used)])
        if not self._has_attempted:
            self._has_attempted = True
            _record_peft_faults(job)


def _batch_norm_in_split_batch(job: Job) -> str | None:
    names = batch_norm.in_use(job.root.model)
    if not names:
        return None
    loader = job.state.train
    micro_batches = len(loader.split(loader.batch_size)[0])
    if micro_batches == 1 and not job.config.accumulation.micro_tokens:
        return None
    return (
        f"{names[0] or 'The model'} is a BatchNorm, and each rank's samples are split, {COUPLED}. "
        "For the whole batch's statistics, set accumulation.micro_batch and accumulation.steps to auto."
    )


def _randomness_beyond_seeds(loader: BatchLoader) -> str | None:
    with contextlib.suppress(Exception):  # A task that cannot bear the trial may still train.
        indices, seeds = loader.draw(0, 2)
        draws = list(zip(indices, seeds, strict=True))
        return unseeded(loader.task, loader.samples, draws[:2])
    return None


def _score_without_predict(task: Task) -> str | None:
    # This asks for the attribute and not for the ability: a composed task has both methods, and may offer neither.
    if takes(task, "score", 1) and not hasattr(task, "predict"):
        return "The task has score(outputs) and no predict(model, batch), so that is never called."
    return None


def _teacher_in_training_mode(model: nn.Module, used: Collection[str]) -> str | None:
    """Names a loaded part that is not frozen and has its dropout on, though an update gave it no gradient."""
    trained = {id(parameter) for name, parameter in model.named_parameters() if name in used}
    for name, part in model.named_modules():
        if not name or not modes.is_loaded(part) or not part.training:
            continue
        got_gradient = any(id(parameter) in trained for parameter in part.parameters())
        if not got_gradient and not modes.is_frozen(part) and dropout.has_rates(part):
            return (
                f"{name} gets no gradient, and runs in training mode, with dropout. "
                "If it is a teacher, freeze it with requires_grad_(False) in model()."
            )
    return None


def _record_peft_faults(job: Job) -> None:
    """Under LoRA, notes the layers that `peft` would get wrong, and warns of the first. Backward must have run."""
    if job.state.lora is None:
        return
    faults: dict[str, str] = {}
    for of_rank in job.world.gather(peft_limits.faults(job.root.model)):
        faults |= of_rank
    if faults:
        log.warning("This run will have only a merged export. %s", peft_limits.explain(faults))
    is_unknown = job.config.compile and not faults  # A compiled block leaves no trace of which weights it reads.
    job.state.lora.peft_faults = None if is_unknown else faults
