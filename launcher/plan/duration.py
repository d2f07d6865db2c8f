"""How long a run takes on GPUs: its FLOPs, over an assumed share of their peak."""

import math
from typing import Any, NamedTuple

from torch import nn

from gacc.launcher.assembly import lora
from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.assembly.sizes import Batching, total_steps
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config import checks, savings
from gacc.launcher.config.schema import Config
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.outline import brief
from gacc.launcher.plan.records import Duration
from gacc.launcher.plan.workload import Workload
from gacc.launcher.strategies.pipeline import idle_share
from gacc.launcher.task import Batch, has_batch_loss
from gacc.launcher.task.abilities import CountsFlops, CountsTokens, runs_forward_twice, supports, traits
from gacc.launcher.task.comparing import HasReference

UTILISATION = 0.4
"""The share of its peak that a GPU is taken to reach while it has work."""
HOST_PARAMETERS_PER_S = 2e9
"""The parameters that a node's processors are taken to update in a second, with the copies to and from its GPUs."""
DEQUANTISING_TOKENS = 100
"""Dequantising a weight for a product is taken to last as long as that product on this many tokens."""


class Model(NamedTuple):
    """What the duration needs to know of the model."""

    flops_per_token: float | str | None
    """What `flops_per_token` returned."""
    parameters: int
    """The trainable ones."""
    teacher_flops: float = 0.0


class _Cost(NamedTuple):
    batch_tokens: int
    flops_per_token: float


def flops_per_token(task: object, model: nn.Module) -> float | str | None:
    """The task's figure, or how asking for it failed. Call it before the model is quantised or made fake."""
    if not supports(task, CountsFlops):
        return None
    try:
        return float(task.flops_per_token(model))
    except Exception as error:
        return brief(error)


def estimate(
    config: Config, hardware: Hardware, load: Workload, task: object, model: Model, samples: Any
) -> Duration | str:
    """The whole run's duration, or what is needed to tell it. `samples` is None if the data is not read."""
    if hardware.device == "cpu":
        return "it needs a GPU, such as --gpu h100"
    cost = _cost(task, model.flops_per_token, load.batch, has_data=samples is not None)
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
    flops = lora.flops_in_training(config.lora, cost.flops_per_token) + model.teacher_flops
    peak_gpu_seconds = tokens * flops / (hardware.tflops * 1e12)
    if hardware.mfu:
        mfu, mfu_basis = hardware.mfu, "--mfu"
    else:
        useful = _useful_shares(config, hardware, task, batching, tokens_per_sample)
        epochs = 1.0 if samples is None or not supports(task, HasReference) else updates * batching.size / len(samples)
        useful |= _scoring_shares(config, task, epochs)
        busy_seconds = peak_gpu_seconds / hardware.ranks / math.prod(useful.values(), start=UTILISATION)
        host_seconds = updates * _host_seconds(config, hardware, model.parameters)
        useful["the update on the host"] = busy_seconds / (busy_seconds + host_seconds)
        mfu, mfu_basis = _assumed_mfu(useful)
    gpu_seconds = peak_gpu_seconds / mfu
    limit = checks.limit_seconds(config.slurm.time)
    return Duration(
        seconds=gpu_seconds / hardware.ranks,
        gpu_hours=gpu_seconds / 3600,
        updates=updates,
        tokens=tokens,
        flops_per_token=flops,
        peak_tflops=hardware.tflops,
        mfu=mfu,
        mfu_basis=mfu_basis,
        limit_seconds=limit if limit else None,
    )


def _cost(task: object, flops: float | str | None, batch: Batch | None, has_data: bool) -> _Cost | str:
    """The tokens in the batch and the FLOPs of one, or what is needed to tell them."""
    count_tokens = task.tokens if supports(task, CountsTokens) else None
    if count_tokens is None or flops is None:
        methods = {"tokens(batch)": count_tokens, "flops_per_token(model)": flops}
        missing = [call for call, method in methods.items() if method is None]
        return f"the task's {' and '.join(missing)}"
    if batch is None:
        return "a batch, from the task's outline(samples) or --read-data"
    if isinstance(flops, str):
        return f"a flops_per_token(model) that works on the meta device ({flops})"
    try:
        tokens = int(count_tokens(batch))
    except Exception as error:
        return f"a tokens(batch) that works ({brief(error)})" if has_data else "the samples' lengths, from --read-data"
    if tokens > 0 and 0 < flops < math.inf:
        return _Cost(tokens, flops)
    return "tokens and flops_per_token above 0"


def _useful_shares(
    config: Config, hardware: Hardware, task: object, batching: Batching, tokens_per_sample: float
) -> dict[str, float]:
    """For each cause of lost time on the GPUs, the share that it leaves."""
    useful = {"recomputing": 1 / (1 + savings.recomputed_share(config))}
    if config.offload.activations:
        useful["offloading activations"] = 1 / (1 + savings.PARKING_SHARE)
    if config.lora.quantize:
        tokens = (
            batching.size * tokens_per_sample / (batching.data_ranks * batching.micro_batches * config.parallel.context)
        )
        useful["dequantising"] = tokens / (tokens + DEQUANTISING_TOKENS)
    exchanging = savings.exchange_share(config, hardware.per_node)
    useful["exchanging activations"] = 1 / (1 + exchanging)
    if runs_forward_twice(task):
        cause = "encoding twice" if has_batch_loss(task) else "the balancing loss's second forward"
        useful[cause] = 3 / (4 - 1 / batching.micro_batches)
    if config.pipeline.stages > 1:
        schedule = instantiate(config.pipeline, "pipeline")
        useful["the pipeline's idle time"] = 1 - idle_share(schedule, config.pipeline.stages, batching.micro_batches)
    busiest = math.ceil(batching.size / batching.data_ranks)
    useful["ranks with fewer samples"] = batching.size / (busiest * batching.data_ranks)
    return useful


def _scoring_shares(config: Config, task: object, epochs: float) -> dict[str, float]:
    """The same for the forwards that only score replies. The reference runs once on each, or on each new pairing."""
    in_training = lora.flops_in_training(config.lora, 3)
    in_update = int(traits(task).runs_for_update_mean)
    for_reference = 1 / max(epochs, 1) + in_update if supports(task, HasReference) else 0
    return {
        "the mismatched replies": in_training / (in_training + in_update),
        "the reference's pass": (in_training + in_update) / (in_training + in_update + for_reference),
    }


def _host_seconds(config: Config, hardware: Hardware, parameters: int) -> float:
    """How long the GPUs wait in each update for `offload.optimizer`. A node's ranks share its processors."""
    if not config.offload.optimizer:
        return 0.0
    is_sharded = config.sharding.stage > 0 or config.parallel.splits_weights
    shards = config.group_size(hardware.ranks, hardware.per_node) * config.parallel.tensor if is_sharded else 1
    return hardware.per_node * parameters / (shards * config.pipeline.stages) / HOST_PARAMETERS_PER_S


def _assumed_mfu(useful: dict[str, float]) -> tuple[float, str]:
    """The MFU that a run would report, which counts neither repeated work nor waiting, and how it comes about."""
    mfu = math.prod(useful.values(), start=UTILISATION)
    causes = [cause for cause, share in useful.items() if share < 1]
    if not causes:
        return mfu, "assumed"
    return mfu, f"{UTILISATION:.0%}, less {' and '.join(causes)}"
