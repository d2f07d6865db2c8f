"""How long a run takes on GPUs: its FLOPs, over an assumed share of their peak."""

from typing import Any

from torch import nn

from gacc.launcher.assembly.instantiate import instantiate, training_samples
from gacc.launcher.assembly.sizes import Batching, total_steps
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config import checks
from gacc.launcher.config.schema import Config
from gacc.launcher.model import lora
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.outline import brief
from gacc.launcher.plan.records import Duration
from gacc.launcher.plan.workload import Workload
from gacc.launcher.strategies.pipeline import idle_share
from gacc.launcher.task import Batch, has_batch_loss, has_method

UTILISATION = 0.4
"""The share of its peak that a GPU is taken to reach while it has work."""


def estimate(
    config: Config, hardware: Hardware, load: Workload, task: Any, model: nn.Module, read_data: bool
) -> Duration | str:
    """The whole run's duration, or what is needed to tell it. Call it before the model is split or traced."""
    if hardware.device == "cpu":
        return "it needs a GPU, such as --gpu h100"
    needs, batching, batch = [], load.batching, load.batch
    if hardware.tflops is None:
        low = hardware.precision != "fp32"
        needs.append("the GPU's speed, from --gpu NAME or --tflops" if low else "the speed in fp32, from --tflops")
    if config.train.steps is None and not read_data:
        needs.append("the number of updates, from train.steps or --read-data")
    if isinstance(work := _work(task, model, batch, read_data), str):
        needs.append(work)
    if needs or isinstance(work, str) or hardware.tflops is None:
        return f"it needs {'; '.join(needs)}"

    samples = None if config.train.steps else len(training_samples(task, config))
    updates = total_steps(config.train, samples, batching.size, Progress())
    length = load.tokens_per_sample or work[0] / batching.largest_micro_batch
    tokens, flops_per_token = round(updates * batching.size * length), work[1] * lora.work(config.lora)
    mfu, basis = (hardware.mfu, "--mfu") if hardware.mfu else _assumed_mfu(config, task, batching)
    gpu_seconds = tokens * flops_per_token / (mfu * hardware.tflops * 1e12)
    limit = checks.limit_seconds(config.slurm.time)
    return Duration(
        gpu_seconds / hardware.ranks, gpu_seconds / 3600, updates, tokens, flops_per_token, hardware.tflops, mfu, basis,
        limit or None,
    )  # fmt: skip


def _work(task: Any, model: nn.Module, batch: Batch | None, read_data: bool) -> tuple[int, float] | str:
    """The tokens in the batch and the FLOPs of one, or what is needed to tell them."""
    if missing := [name for name in ("tokens(batch)", "flops_per_token(model)") if not _has(task, name)]:
        return f"the task's {' and '.join(missing)}"
    if batch is None:
        return "a batch, from the task's outline(samples) or --read-data"
    try:
        flops = float(task.flops_per_token(model))
    except Exception as error:
        return f"a flops_per_token(model) that works on the meta device ({brief(error)})"
    try:
        tokens = int(task.tokens(batch))
    except Exception as error:
        return f"a tokens(batch) that works ({brief(error)})" if read_data else "the samples' lengths, from --read-data"
    return (tokens, flops) if tokens > 0 and 0 < flops < float("inf") else "tokens and flops_per_token above 0"


def _has(task: Any, call: str) -> bool:
    return has_method(task, call.partition("(")[0])


def _assumed_mfu(config: Config, task: Any, batching: Batching) -> tuple[float, str]:
    """The MFU that a run would report, which counts neither repeated work nor waiting, and how it comes about."""
    stages, busiest = config.pipeline.stages, -(-batching.size // batching.data_ranks)
    idle = idle_share(instantiate(config.pipeline, "pipeline"), stages, batching.micro_batches) if stages > 1 else 0
    useful = {
        "recomputing": 3 / 4 if config.activation_checkpointing else 1,  # A backward costs two forwards.
        "encoding twice": 3 / (4 - 1 / batching.micro_batches) if has_batch_loss(task) else 1,
        "the pipeline's idle time": 1 - idle,
        "ranks with fewer samples": batching.size / (busiest * batching.data_ranks),
    }
    mfu = UTILISATION
    for share in useful.values():
        mfu *= share
    losses = " and ".join(name for name, share in useful.items() if share < 1)
    return mfu, f"{UTILISATION:.0%}, less {losses}" if losses else "assumed"
