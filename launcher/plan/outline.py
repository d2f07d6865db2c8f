"""A task's model, one micro-batch and the fused layers, as tensors that have shapes and no memory."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gacc.launcher.assembly import instantiate
from gacc.launcher.config.schema import Config, Ops
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.model import lora
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.model.patching import patched
from gacc.launcher.task import Batch, Task, has_method
from gacc.ops import dropout, fused, projected_loss, rms_norm, rotary, stand_ins, swiglu


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def build(task: Task, config: Config, samples: int, rows: TokenRows | None = None) -> tuple[nn.Module, Batch | None]:
    """The model on the meta device, and a batch of that many samples if the task has an outline."""
    outline = task.outline if has_method(task, "outline") else None
    tokens = config.accumulation.micro_tokens
    limit = {"tokens": tokens} if tokens and outline and "tokens" in inspect.signature(outline).parameters else {}
    try:
        with torch.device("meta"):
            made = outline(samples, **limit) if outline else (instantiate.describe_model(task, config.seed), None)
    except GaccError:
        raise
    except Exception as error:
        raise InputError(
            f"The task's {'outline' if outline else 'model'}() does not work without memory, on the meta device "
            f"({brief(error)}). Give the task an `outline(samples)` that builds the model without loading "
            "weights, moving it or reading a tensor's values (docs/plan.md)."
        ) from None
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise InputError(f"The task's outline returned {type(made).__name__}. Return the model and a batch.")
    lora.adapt(task, made[0], config.lora, config.seed, rows)
    return made[0], made[1]


def _like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")


def fake_batch(batch: Batch) -> Batch:
    """A batch's tensors as fake ones. Call it under a fake-tensor mode."""
    faked: Batch = tree_map_only(Tensor, _like, batch)
    return faked


def fake_model(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Makes a model's tensors fake, under that mode. Unlike meta ones, they follow autocast and pick real kernels."""
    names = {id(p): name for name, p in model.named_parameters()}
    fakes: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        held: dict[str, Any] = {**vars(module), **module._buffers, **module._parameters}
        for name, tensor in held.items():
            if not isinstance(tensor, Tensor):
                continue
            if id(tensor) not in fakes:
                fake = _like(tensor, dtypes.get(names.get(id(tensor), "")))
                is_parameter = isinstance(tensor, nn.Parameter)
                fakes[id(tensor)] = tensor, nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
            setattr(module, name, fakes[id(tensor)][1])


def uses_triton(ops: Ops, device: str) -> bool:
    return ops.backend == "triton" or (ops.backend == "auto" and device == "cuda")


@contextlib.contextmanager
def fused_layers(ops: Ops, device: str) -> Iterator[None]:
    """Makes the fused layers take the memory on fake tensors that they would on `device`."""
    triton = uses_triton(ops, device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fused.using("reference" if ops.fused else "plain"))
        stack.enter_context(patched(projected_loss, "CHUNK", {"cpu": projected_loss.CHUNK[device]}))
        stack.enter_context(patched(projected_loss, "REFERENCE", stand_ins.loss_rows("cpu" if triton else device)))
        if triton and ops.fused:
            stack.enter_context(patched(fused, "add_norm", stand_ins.add_norm))
            stack.enter_context(patched(dropout, "REFERENCE", stand_ins.drop))
            stack.enter_context(patched(rms_norm, "REFERENCE", stand_ins.RMS_NORM))
            stack.enter_context(patched(rotary, "REFERENCE", stand_ins.turn))
            stack.enter_context(patched(swiglu, "REFERENCE", stand_ins.SWIGLU))
        yield
