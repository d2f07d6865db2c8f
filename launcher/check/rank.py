"""One rank of `gacc check`. Rank 0 also runs the plain side."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from gacc.launcher.assembly.dropout import make_sites
from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.assembly.job import Job, build_job
from gacc.launcher.assembly.samples import training_samples
from gacc.launcher.check import contract, dropout, formulas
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
from gacc.launcher.task.abilities import Verifies, supports
from gacc.ops import fused

LOWEST_PEAK = 1e-3
SKIPS = 32
"""The most skipped attempts: enough for a dynamic scale to fall from its highest to 1."""


def _reference(config: Config, device: torch.device, dtype: torch.dtype, rows: TokenRows | None) -> Reference:
    """Builds the reference on a second task and model, which the engine has never touched."""
    task = make_task(config)
    samples = training_samples(task, config)
    model = make_model(task, config.seed, config.lora, rows)
    _verify(task, model.to(device))
    reference = (BatchReference if has_batch_loss(task) else Reference)(task, model, samples, device, dtype)
    reference.sites = make_sites(task, model, blocks.find(task, model), device, fused_attention=False)
    return reference


def _verify(task: object, model: nn.Module) -> None:
    if meta.defers(task) and supports(task, Verifies):
        with torch.no_grad(), evaluating(model):
            task.verify(model)


def _draws(loader: BatchLoader, start: int, count: int) -> Draws:
    return list(zip(*loader.draw(start, count), strict=True))


def _micro_batches(loader: BatchLoader, attempt: int) -> list[list[Draws]]:
    size = loader.batch_size
    shares = (loader.share(attempt * size, size, rank) for rank in range(len(loader.split(size))))
    return [[list(zip(indices, seeds, strict=True)) for indices, seeds, _ in share if indices] for share in shares]


def _visible_rates(job: Job, updates: int) -> list[float]:
    """The schedule's first rates, raised if need be: a warm-up's changes are lost in the weights' last digits."""
    rates = [job.rate(min(step, job.steps - 1)) for step in range(updates)]
    peak = max(job.config.optimizer.lr, LOWEST_PEAK, *rates)
    return [rate * peak / max(rates) if max(rates) > 0 else peak for rate in rates]


@contextlib.contextmanager
def _fixed_statistics(model: nn.Module) -> Iterator[None]:
    """Puts BatchNorm in eval mode, so that the rest of the loss can be checked sample by sample."""
    with restoring(model):
        for layer in batch_norm.layers(model).values():
            layer.eval()
        yield


def _run(job: Job, updates: int, part_size: int, is_whole: bool) -> CheckResult:
    """With `is_whole`, the plain side takes each update's samples at once, as BatchNorm needs."""
    config, world = job.config, job.world
    rates = _visible_rates(job, updates)
    job.rate = rates.__getitem__
    observer = Observer(job)
    lines = {name: text for name, text in job.summary.items() if name != "updates"}
    lines["rates"] = ", ".join(f"{rate:.3g}" for rate in rates)
    if config.optimizer.target not in formulas.KNOWN:
        lines["not compared"] = "your optimizer's formula: its changes are compared with its own on whole tensors"

    comparison, choice = None, dropout.Choice()
    if world.rank == 0:
        rows = job.state.lora.token_rows if job.state.lora else None
        reference = _reference(config, world.device, job.root.dtype, rows)
        comparison = Comparison(
            job, reference, rates.__getitem__, job.state.train.batch_size if is_whole else part_size
        )
        with fused.using("plain"), _fixed_statistics(reference.model) if is_whole else contextlib.nullcontext():
            choice, finding = dropout.examine(reference, _draws(job.state.train, 0, contract.SAMPLES), world.device)
        lines |= dropout.describe(choice, reference.model, world.device.type == "cuda" and not config.deterministic)
        if finding.sound:
            lines["loss"] = finding.text
        else:
            comparison.faults.append(finding.text)
    job.root.sites = dropout.apply(world.broadcast_object(choice), job.root.model, job.root.sites, world.device)

    def faulty(work: Callable[[Comparison], None]) -> bool:
        if comparison is not None:
            with fused.using("plain"):
                work(comparison)
        return world.broadcast_object(comparison is not None and bool(comparison.faults))

    stop = faulty(partial(Comparison.start, state=observer.state()))
    stream, attempt, step = job.state.train.stream(), 0, 0
    while not stop and step < updates and attempt - step < SKIPS:
        micro_batches = _micro_batches(job.state.train, attempt)  # First, since a stream does not go back.
        draws = _draws(job.state.train, attempt * job.state.train.batch_size, job.state.train.batch_size)
        micro_batches = [[draws]] if is_whole else micro_batches
        seen = observer.attempt(next(stream), step)
        stop = faulty(partial(Comparison.attempt, seen=seen, draws=draws, micro_batches=micro_batches))
        attempt, step = attempt + 1, step + seen.attempt.applied
    if comparison is None:
        return CheckResult(step)
    if not stop and step < updates:
        comparison.faults.append(
            f"{SKIPS} attempts were skipped, so only {step} of {updates} updates were compared. The table says why."
        )
    return CheckResult(step, lines=lines, differences=comparison.differences, faults=comparison.faults)


def check(config: Config, world: World, updates: int, part_size: int, is_split: bool = True) -> CheckResult:
    """`is_split` says whether the user chose the micro-batches. If not, a model with BatchNorm runs in one a rank."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        job = build_job(config, world)
        is_whole = not is_split and any(world.gather(bool(batch_norm.in_use(job.root.model))))
        if is_whole:
            del job
            job = build_job(config.override({"accumulation.steps": 1}), world)
        with job.changes.following():
            return _run(job, updates, part_size, is_whole)
