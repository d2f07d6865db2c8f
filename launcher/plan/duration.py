"""How long a run takes on GPUs: its FLOPs, over an assumed share of their peak."""

import math
from typing import Any, NamedTuple

from torch import nn

from gacc.launcher.assembly import lora
from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.assembly.sizes import Batching, total_steps
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config import checks
from gacc.launcher.config.schema import Config
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.outline import brief
from gacc.launcher.plan.records import Duration
from gacc.launcher.plan.workload import Workload
from gacc.launcher.strategies.pipeline import idle_share
from gacc.launcher.task import Batch, has_batch_loss
from gacc.launcher.task.abilities import CountsFlops, CountsTokens, supports

UTILISATION = 0.4
"""The share of its peak that a GPU is taken to reach while it has work."""


class _Cost(NamedTuple):
    batch_tokens: int
    flops_per_token: float


def estimate(
    config: Config, hardware: Hardware, load: Workload, task: object, model: nn.Module, samples: Any
) -> Duration | str:
    """The whole run's duration, or what is needed to tell it. `samples` is None if the data is not read.

    Call it before the model is split or traced.
    """
    if hardware.device == "cpu":
        return "it needs a GPU, such as --gpu h100"
    cost = _cost(task, model, load.batch, has_data=samples is not None)
    needs = []
    if hardware.tflops is None and hardware.precision == "fp32":
        needs.append("the speed in fp32, from --tflops")
    elif hardware.tflops is None:
        needs.append("the GPU's speed, from --gpu NAME or --tflops")
    if config.train.steps is None and samples is None:
        needs.append("the number of updates, from train.steps or --read-data")
    if isinstance(cost, str):
        needs.append(cost)
    if needs:
        return f"it needs {'; '.join(needs)}"
    assert isinstance(cost, _Cost) and hardware.tflops is not None

    batching = load.batching
    sample_count = None if config.train.steps else len(samples)
    updates = total_steps(config.train, sample_count, batching.size, Progress())
    tokens_per_sample = load.tokens_per_sample
    if not tokens_per_sample:
        tokens_per_sample = cost.batch_tokens / batching.largest_micro_batch
    tokens = round(updates * batching.size * tokens_per_sample)
    flops_per_token = lora.flops_in_training(config.lora, cost.flops_per_token)
    mfu, mfu_basis = (hardware.mfu, "--mfu") if hardware.mfu else _assumed_mfu(config, task, batching)
    gpu_seconds = tokens * flops_per_token / (mfu * hardware.tflops * 1e12)
    limit = checks.limit_seconds(config.slurm.time)
    return Duration(
        seconds=gpu_seconds / hardware.ranks,
        gpu_hours=gpu_seconds / 3600,
        updates=updates,
        tokens=tokens,
        flops_per_token=flops_per_token,
        peak_tflops=hardware.tflops,
        mfu=mfu,
        mfu_basis=mfu_basis,
        limit_seconds=limit if limit else None,
    )


def _cost(task: object, model: nn.Module, batch: Batch | None, has_data: bool) -> _Cost | str:
    """The tokens in the batch and the FLOPs of one, or what is needed to tell them."""
    count_tokens = task.tokens if supports(task, CountsTokens) else None
    count_flops = task.flops_per_token if supports(task, CountsFlops) else None
    if count_tokens is None or count_flops is None:
        methods = {"tokens(batch)": count_tokens, "flops_per_token(model)": count_flops}
        missing = [call for call, method in methods.items() if method is None]
        return f"the task's {' and '.join(missing)}"
    if batch is None:
        return "a batch, from the task's outline(samples) or --read-data"
    try:
        flops = float(count_flops(model))
    except Exception as error:
        return f"a flops_per_token(model) that works on the meta device ({brief(error)})"
    try:
        tokens = int(count_tokens(batch))
    except Exception as error:
        return f"a tokens(batch) that works ({brief(error)})" if has_data else "the samples' lengths, from --read-data"
    if tokens > 0 and 0 < flops < math.inf:
        return _Cost(tokens, flops)
    return "tokens and flops_per_token above 0"


def _assumed_mfu(config: Config, task: object, batching: Batching) -> tuple[float, str]:
    """The MFU that a run would report, which counts neither repeated work nor waiting, and how it comes about."""
    useful: dict[str, float] = {}  # For each cause of lost time, the share that it leaves.
    if config.activation_checkpointing:
        useful["recomputing"] = 3 / 4  # A backward costs two forwards.
    if has_batch_loss(task):
        useful["encoding twice"] = 3 / (4 - 1 / batching.micro_batches)
    if config.pipeline.stages > 1:
        schedule = instantiate(config.pipeline, "pipeline")
        useful["the pipeline's idle time"] = 1 - idle_share(schedule, config.pipeline.stages, batching.micro_batches)
    busiest = math.ceil(batching.size / batching.data_ranks)
    useful["ranks with fewer samples"] = batching.size / (busiest * batching.data_ranks)
    mfu = math.prod(useful.values(), start=UTILISATION)
    causes = [cause for cause, share in useful.items() if share < 1]
    if not causes:
        return mfu, "assumed"
    return mfu, f"{UTILISATION:.0%}, less {' and '.join(causes)}"
