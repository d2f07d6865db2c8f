"""What to try when a job does not fit, from the figures that its plan has anyway. `--fit` checks by planning."""

from collections.abc import Iterator, Mapping

from gacc.launcher.config import savings
from gacc.launcher.config.savings import Circumstances
from gacc.launcher.config.schema import Config
from gacc.launcher.plan.hardware import USABLE, Hardware
from gacc.launcher.plan.records import Host, Memory, Stage
from gacc.launcher.plan.render import size

_WORTHWHILE = 0.1
"""A setting is named only if the memory that it lowers is at least this share of what is too much."""


def on_fitting(
    config: Config, hardware: Hardware, job: Circumstances, stages: Mapping[int, Stage], hosts: Mapping[int, Host]
) -> Iterator[str]:
    """Nothing if the job fits at its own ZeRO stage."""
    own = config.sharding.stage
    if config.group_size(hardware.ranks, hardware.per_node) == 1:  # The ZeRO stages shard nothing.
        stages = {own: stages[own]}
    fitting = [number for number, stage in stages.items() if hardware.holds(stage.memory.total, hosts[number].needed)]
    if own in fitting:
        return
    subject = f"Stage {own}" if len(stages) > 1 else "The job"
    is_too_large = not hardware.holds(stages[own].memory.total, 0)
    if is_too_large and hardware.gpu is not None:
        problem = f"{subject} does not fit in {USABLE:.0%} of {size(hardware.gpu.memory)}."
    else:
        needed = size(hosts[own].needed)
        problem = f"{subject} needs {needed} of a node's RAM, and may take {size(hardware.host_limit)}."
    if fitting:
        yield f"{problem} Use sharding.stage={fitting[0]}."
    elif is_too_large:
        leanest = min(stages, key=lambda number: (stages[number].memory.total, number != own))
        yield f"{problem} {_what_to_try(config, hardware, job, leanest, stages[leanest].memory)}"
    else:
        yield f"{problem} Use more nodes, or nodes with more RAM."


def _what_to_try(config: Config, hardware: Hardware, job: Circumstances, zero_stage: int, memory: Memory) -> str:
    """`memory` is that of the ZeRO stage that needs the least."""
    assert hardware.limit is not None
    lean = config.override({"sharding.stage": zero_stage})
    fixed = memory.weights + memory.gradients
    if fixed > hardware.limit and savings.step(savings.SAVINGS["group size"], lean, job) is None:
        return f"The weights and gradients alone take {size(fixed)}. {_beyond_speed_settings(config, job)}"

    lowered = {
        "group size": memory.resident,
        "keeping": memory.buffers,
        "micro-batch": memory.activations,
        "context": memory.activations,
        "experts": memory.weights + memory.gradients + memory.buffers,
        "recomputing": memory.activations,
        "offloading activations": memory.activations,
        "offloading the optimizer": memory.optimizer,
    }
    excess = memory.total - hardware.limit
    choices = [] if zero_stage == config.sharding.stage else [f"sharding.stage={zero_stage}"]
    for kind, part in lowered.items():
        steps = list(savings.climb(savings.SAVINGS[kind], lean, job))
        if steps and part >= _WORTHWHILE * excess:
            choices.append(" ".join(savings.overrides(steps[-1])))
    if not choices:
        return f"No speed setting is left that would help. {_beyond_speed_settings(config, job)}"
    return f"These would help: {', '.join(choices)}. `gacc plan --fit` looks for the fastest layout that fits."


def _beyond_speed_settings(config: Config, job: Circumstances) -> str:
    more = "more GPUs" if job.device == "cuda" else "more nodes"
    if config.lora.quantize:
        return f"It needs {more}, or larger ones. `gacc plan --fit` says how many."
    other = "lora.quantize=nf4" if config.lora.rank else "LoRA, as with lora.rank=16"
    return f"It needs {more}, or {other}. `gacc plan --fit` says what would be enough."
