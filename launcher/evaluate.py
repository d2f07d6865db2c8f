"""Scoring the model on the held-out data. Each sample counts once, on any number of ranks."""

import math
from collections import Counter

import torch
from torch import Tensor

from gacc.launcher import order
from gacc.launcher.assemble import Job
from gacc.launcher.cluster import watchdog
from gacc.launcher.errors import InputError
from gacc.launcher.guards.start import compare_metrics
from gacc.launcher.model.agreement import copy_from_first
from gacc.launcher.samples import seed_generators
from gacc.launcher.task import has_method


def settle(job: Job) -> None:
    """Waits for the weights, and gives every rank the first rank's buffers, such as BatchNorm's means."""
    job.loop.engine.wait()
    data, buffers = job.mesh.data(), dict(job.root.model.named_buffers())
    forms = job.mesh.world.gather({name: (tuple(x.shape), str(x.dtype)) for name, x in buffers.items()})
    # A cache that each rank has grown to fit its own batches stays that rank's own.
    alike = [name for name in sorted(buffers) if len({forms[rank].get(name) for rank in data.ranks}) == 1]
    copy_from_first(data, [buffers[name] for name in alike])


@torch.no_grad()
def evaluate(job: Job, guarded: bool = False) -> dict[str, float | None]:
    """Scores the model on the evaluation data. With `guarded`, it also warns of a metric that is no sum."""
    assert job.eval is not None
    settle(job)
    modes = {module: module.training for module in job.root.modules()}
    job.root.eval()
    sums: dict[str, Tensor] = {}
    terms = 0
    try:
        for micro_batches in job.eval.once(job.batch_size):
            for micro_batch in micro_batches:
                watchdog.beat()
                seed_generators(order.seed_of(job.config.seed, *micro_batch.indices[:1]), job.mesh.world.device)
                scores = job.loop.runner.evaluate(micro_batch)
                terms += micro_batch.terms if scores else 0
                for name, value in scores.items():
                    sums[name] = value.double() + sums.get(name, 0.0)
        if guarded and has_method(job.root.task, "metrics"):
            compare_metrics(job)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        raise InputError(
            "The task takes a gradient during evaluation, which runs under torch.no_grad(). "
            "Put that part of `loss` or `metrics` under `with torch.enable_grad():`."
        ) from None
    finally:
        for module, training in modes.items():
            module.training = training
    totals: Counter[str] = Counter()
    gathered = job.mesh.world.gather((terms, {name: value.item() for name, value in sums.items()}))
    for _, part in gathered:
        totals.update(part)
    count = sum(own for own, _ in gathered)
    means = {name: total / count if count else None for name, total in totals.items()}
    if getattr(job.root.task, "perplexity", False) is True and (loss := means["eval_loss"]) is not None:
        means["perplexity"] = math.inf if loss > 700 else math.exp(loss)
    return means
