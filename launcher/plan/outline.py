"""A task's model, one micro-batch and the fused layers, as tensors that have shapes and no memory."""

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from gacc.launcher.assembly.instantiate import describe_model
from gacc.launcher.config.schema import Config, Ops
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.model import experts, lora
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.task import Batch, Task
from gacc.launcher.task.abilities import Outlines, supports, traits
from gacc.ops import stand_ins


def brief(error: Exception) -> str:
    """An error's class and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def build(
    task: Task, config: Config, samples: int, rows: TokenRows | None = None, with_experts: bool = True
) -> tuple[nn.Module, Batch | None]:
    """Like `without_adapters`, with the config's LoRA adapters and these token rows."""
    model, batch = without_adapters(task, config, samples)
    lora.adapt(task, model, config.lora, config.seed, rows, with_experts)
    return model, batch


def without_adapters(task: Task, config: Config, samples: int) -> tuple[nn.Module, Batch | None]:
    """The model on the meta device, and a batch of that many samples if the task has an outline."""
    try:
        with torch.device("meta"):
            if not supports(task, Outlines):
                return describe_model(task, config.seed), None
            made = _call_outline(task, samples, config.accumulation.micro_tokens)
    except GaccError:
        raise
    except Exception as error:
        method = "outline" if supports(task, Outlines) else "model"
        raise InputError(
            f"The task's {method}() does not work without memory, on the meta device "
            f"({brief(error)}). Give the task an `outline(samples)` that builds the model without loading "
            "weights, moving it or reading a tensor's values (docs/plan.md)."
        ) from None
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise InputError(f"The task's outline returned {type(made).__name__}. Return the model and a batch.")
    experts.route_in_fp32(made[0])
    if traits(task).trains_in_eval_mode:
        made[0].eval()
    return made[0], made[1]


def _call_outline(task: Outlines, samples: int, micro_tokens: int | None) -> Any:
    """Passes on `accumulation.micro_tokens` if the method names `tokens`."""
    options = {}
    if micro_tokens and "tokens" in inspect.signature(task.outline).parameters:
        options["tokens"] = micro_tokens
    return task.outline(samples, **options)


def uses_triton(ops: Ops, device: str) -> bool:
    return ops.backend == "triton" or (ops.backend == "auto" and device == "cuda")


def fused_layers(ops: Ops, device: str) -> contextlib.AbstractContextManager[None]:
    """Makes the fused layers take the memory on fake tensors that they would on `device`."""
    return stand_ins.fused_layers(device, ops.fused, uses_triton(ops, device))
