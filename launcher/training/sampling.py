"""Continuing `eval.prompts`. Every rank runs every forward, so it works at any stage and in a pipeline."""

from typing import Any

import torch

from gacc.launcher.assembly.job import Job
from gacc.launcher.cluster import watchdog
from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.errors import InputError
from gacc.launcher.model.modes import evaluating
from gacc.launcher.report.records import Row
from gacc.launcher.task import Batch, has_method


def check(job: Job) -> None:
    """Refuses prompts that cannot be continued, before any training."""
    task: Any = job.root.task
    if not job.config.eval.prompts:
        return
    last = job.state.mesh.group("pipeline").rank == job.config.pipeline.stages - 1
    predicts = has_method(job.root.stage or task, "next_tokens") or not last
    if not has_method(task, "generate") or not all(job.world.gather(predicts)):
        raise InputError(
            "eval.prompts is set, and the task cannot continue a text: it needs `generate`, and it or its last "
            "pipeline stage needs `next_tokens` (docs/tasks.md). Leave the key out."
        )
    sample(job, most=0)


@torch.no_grad()
def sample(job: Job, most: int | None = None) -> list[Row]:
    """Each prompt with its greedy continuation, of at most `most` tokens."""
    task: Any = job.root.task
    if not (prompts := job.config.eval.prompts):
        return []

    def predict(batch: Batch) -> list[int]:
        watchdog.beat()
        tokens = job.runner.call(MicroBatch(batch), "next_tokens")
        # All take one rank's, so that rounding cannot make them stop at different steps.
        agreed: Any = job.world.gather(None if tokens is None else tokens.tolist())[-1]
        return list(agreed)

    job.state.synchronize()
    seed_generators(order.seed_of(job.config.seed), job.world.device)
    # Each step has another length, which is not worth a compilation.
    with evaluating(job.root), torch.compiler.set_stance("force_eager"):
        texts = task.generate(prompts, job.config.eval.max_new_tokens if most is None else most, predict)
    return [{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]
