"""One rank of `gacc check`. Rank 0 also runs the plain side."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from gacc.launcher.assembly.dropout import make_sites
from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.assembly.job import Job, build_job
from gacc.launcher.assembly.loaders import example_batch
from gacc.launcher.assembly.samples import training_samples
from gacc.launcher.check import contract, dropout, formulas
from gacc.launcher.check.balanced import BalancedReference
from gacc.launcher.check.compare import Comparison
from gacc.launcher.check.observe import Observer
from gacc.launcher.check.reference import BatchReference, Draws, Reference
from gacc.launcher.check.result import CheckResult
from gacc.launcher.config.schema import Config
from gacc.launcher.data.loader import BatchLoader
from gacc.launcher.distributed.world import World
from gacc.launcher.model import batch_norm, blocks, meta
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.model.modes import evaluating, restoring
from gacc.launcher.task import has_batch_loss
from gacc.launcher.task.abilities import Verifies, has_balancing_loss, supports
from gacc.launcher.training.reference_pass import ReferencePass
from gacc.ops import fused

LOWEST_PEAK = 1e-3
"""The least that the check's highest learning rate may be."""
SKIPS = 32
"""The most skipped attempts: enough for a dynamic scale to fall from its highest to 1."""


def _reference(config: Config, device: torch.device, dtype: torch.dtype, rows: TokenRows | None) -> Reference:
    """Builds the reference on a second task and model, which the engine has never touched."""
    task = make_task(config)
    samples = training_samples(task, config)
    model = make_model(task, config.seed, config.lora, rows, partial(example_batch, task, samples))
    _verify(task, model.to(device))
    reference = _kind_of_reference(task)(task, model, samples, device, dtype)
    reference.sites = make_sites(task, model, blocks.find(task, model), device, fused_attention=False)
    return reference


def _kind_of_reference(task: object) -> type[Reference]:
    if has_batch_loss(task):
        return BatchReference
    return BalancedReference if has_balancing_loss(task) else Reference


def _verify(task: object, model: nn.Module) -> None:
    if meta.defers(task) and supports(task, Verifies):
        with torch.no_grad(), evaluating(model):
            task.verify(model)


def _draws(loader: BatchLoader, start: int, count: int) -> Draws:
    return list(zip(*loader.draw(start, count), strict=True))


def _micro_batches(loader: BatchLoader, attempt: int) -> list[list[Draws]]:
    """Each data-parallel rank's micro-batches, without the empty ones."""
    size = loader.batch_size
    by_rank: list[list[Draws]] = []
    for rank in range(len(loader.split(size))):
        share = loader.share(attempt * size, size, rank)
        by_rank.append([list(zip(indices, seeds, strict=True)) for indices, seeds, _ in share if indices])
    return by_rank


def _visible_rates(job: Job, updates: int) -> list[float]:
    """The schedule's first rates, raised if need be: a warm-up's changes are lost in the weights' last digits."""
    rates = [job.rate(min(step, job.steps - 1)) for step in range(updates)]
    peak = max(job.config.optimizer.lr, LOWEST_PEAK, *rates)
    if max(rates) <= 0:
        return [peak] * updates
    return [rate * peak / max(rates) for rate in rates]


@contextlib.contextmanager
def _fixed_statistics(model: nn.Module) -> Iterator[None]:
    """Puts BatchNorm in eval mode, so that the rest of the loss can be checked sample by sample."""
    with restoring(model):
        for layer in batch_norm.layers(model).values():
            layer.eval()
        yield


def _opening_lines(job: Job, rates: list[float]) -> dict[str, str]:
    lines = {name: text for name, text in job.summary.items() if name != "updates"}
    lines["rates"] = ", ".join(f"{rate:.3g}" for rate in rates)
    if job.config.optimizer.target not in formulas.KNOWN:
        lines["not compared"] = "your optimizer's formula: its changes are compared with its own on whole tensors"
    return lines


def _start_plain_side(job: Job, part_size: int, is_whole: bool) -> tuple[Comparison, dropout.Choice, dict[str, str]]:
    """Builds the reference and examines the task on it. Also returns the dropout that stays on, and lines to show."""
    device = job.world.device
    rows = job.state.lora.token_rows if job.state.lora else None
    reference = _reference(job.config, device, job.root.dtype, rows)
    comparison = Comparison(job, reference, job.rate, job.state.train.batch_size if is_whole else part_size)
    statistics = _fixed_statistics(reference.model) if is_whole else contextlib.nullcontext()
    with fused.using("plain"), statistics:
        choice, finding = dropout.examine(reference, _draws(job.state.train, 0, contract.SAMPLES), device)
    lines = dropout.describe(choice, reference.model, device.type == "cuda" and not job.config.deterministic)
    if finding.sound:
        lines["loss"] = finding.text
    else:
        comparison.faults.append(finding.text)
    return comparison, choice, lines


def _compare_updates(job: Job, observer: Observer, comparison: Comparison | None, updates: int, is_whole: bool) -> int:
    """Runs attempts until enough updates agree, or one does not. Returns the updates that were compared.

    Only rank 0 has a `comparison`.
    """

    def finds_fault(compare: Callable[[Comparison], None]) -> bool:
        if comparison is not None:
            with fused.using("plain"):
                compare(comparison)
        return job.world.broadcast_object(comparison is not None and bool(comparison.faults))

    loader = job.state.train
    has_fault = finds_fault(partial(Comparison.start, state=observer.state()))
    stream = loader.stream()
    job.state.eval = None  # The check evaluates nothing, so the reference need not cover that data.
    reference_pass = ReferencePass(job)
    attempts = 0
    applied = 0
    while not has_fault and applied < updates and attempts - applied < SKIPS:
        micro_batches = _micro_batches(loader, attempts)  # First, since a stream does not go back.
        draws = _draws(loader, attempts * loader.batch_size, loader.batch_size)
        if is_whole:
            micro_batches = [[draws]]
        position = attempts * loader.batch_size
        if reference_pass.lacks(position) and not reference_pass.cover(position, updates - applied, applied):
            raise KeyboardInterrupt
        seen = observer.attempt(next(stream), applied)
        has_fault = finds_fault(partial(Comparison.attempt, seen=seen, draws=draws, micro_batches=micro_batches))
        attempts += 1
        if seen.attempt.applied:
            applied += 1
    return applied


def _run(job: Job, updates: int, part_size: int, is_whole: bool) -> CheckResult:
    """With `is_whole`, the plain side takes each update's samples at once, as BatchNorm needs."""
    world = job.world
    rates = _visible_rates(job, updates)
    job.rate = rates.__getitem__
    observer = Observer(job)
    lines = _opening_lines(job, rates)

    comparison = None
    choice = dropout.Choice()
    if world.rank == 0:
        comparison, choice, plain_lines = _start_plain_side(job, part_size, is_whole)
        lines |= plain_lines
    job.root.sites = dropout.apply(world.broadcast_object(choice), job.root.model, job.root.sites, world.device)

    compared = _compare_updates(job, observer, comparison, updates, is_whole)
    if comparison is None:
        return CheckResult(compared)
    if not comparison.faults and compared < updates:
        comparison.faults.append(
            f"{SKIPS} attempts were skipped, so only {compared} of {updates} updates were compared. The table says why."
        )
    return CheckResult(compared, lines=lines, differences=comparison.differences, faults=comparison.faults)


def _build_again(config: Config, world: World) -> Job:
    """Builds a job without the warnings that the first one has already given."""
    logging.disable(logging.WARNING)
    try:
        return build_job(config, world)
    finally:
        logging.disable(logging.NOTSET)


def check(config: Config, world: World, updates: int, part_size: int, is_split: bool = True) -> CheckResult:
    """`is_split` says whether the user chose the micro-batches. If not, a model with BatchNorm runs in one a rank."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        job = build_job(config, world)
        is_whole = not is_split and any(world.gather(bool(batch_norm.in_use(job.root.model))))
        if is_whole:
            del job
            job = _build_again(config.override({"accumulation.steps": 1}), world)
        with job.changes.following():
            return _run(job, updates, part_size, is_whole)
