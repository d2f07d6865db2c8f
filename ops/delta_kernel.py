"""The gated delta rule in the kernels of `flash-linear-attention`, where that is installed and passes a trial.

With some GPUs and releases of Triton its backward is wrong or fails, so each size of head is tried before it is used.
"""

import functools
import importlib
import importlib.util
import inspect
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gacc.ops import fused
from gacc.ops.torch_private import FakeTensor

log = logging.getLogger(__name__)

Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Sequence[int]], Tensor]
"""Takes what `delta_rule.gated_delta_rule` takes."""

_TRIAL_LENGTHS = (150, 70)
_TOLERANCE = 0.03


class _Sizes(NamedTuple):
    """What the kernels are compiled for."""

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    device: torch.device


def applies(key: Tensor, value: Tensor, reference: Rule) -> bool:
    """Whether `run` is to take these. It tunes its kernels by timing them, so it is not deterministic."""
    if not fused.has_kernels() or torch.are_deterministic_algorithms_enabled() or not _suits(value):
        return False
    return _is_sound(_Sizes(value.size(1), key.size(2), value.size(2), value.dtype, value.device), reference)


def _suits(value: Tensor) -> bool:
    return value.is_cuda and value.element_size() == 2 and not isinstance(value, FakeTensor)


def run(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, log_beta: Tensor, lengths: Sequence[int]
) -> Tensor:
    group = value.size(1) // key.size(1)
    if group > 1:  # Only its later releases take fewer key heads.
        query = query.repeat_interleave(group, 1)
        key = key.repeat_interleave(group, 1)
    kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    on_host, on_device = _bounds(tuple(lengths), value.device)
    options: dict[str, Any] = {"cu_seqlens": on_device, "use_qk_l2norm_in_kernel": True}
    if "cu_seqlens_cpu" in inspect.signature(kernel).parameters:  # Without it, it reads the bounds from the device.
        options["cu_seqlens_cpu"] = on_host
    beta = log_beta.exp().to(value.dtype)
    out: Tensor = kernel(query[None], key[None], value[None], g=log_decay[None], beta=beta[None], **options)[0]
    return out.squeeze(0)


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _bounds(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The layers share these, since the library keeps what it works out from them by their identity."""
    bounds = torch.tensor([0, *accumulate(lengths)])
    return bounds, bounds.to(device, non_blocking=True)


@functools.cache
def _is_sound(sizes: _Sizes, reference: Rule) -> bool:
    if importlib.util.find_spec("fla") is None:
        return False
    # A new thread has none of this one's hooks and modes, such as those of a block that is being checkpointed.
    with ThreadPoolExecutor(1) as pool:
        fault = pool.submit(_fault, sizes, reference).result()
    if fault:
        log.warning("The gated delta rule runs in torch ops, since flash-linear-attention %s.", fault)
    return fault is None


def _fault(sizes: _Sizes, reference: Rule) -> str | None:
    if sizes.device.type == "cuda":
        torch.cuda.set_device(sizes.device)
    expected = _value_and_gradients(reference, sizes)
    try:
        found = _value_and_gradients(run, sizes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"fails here ({type(error).__name__}: {error})"
    for actual, wanted in zip(found, expected, strict=True):
        if not (actual - wanted).norm() <= _TOLERANCE * wanted.norm():  # Written with `not`, so that NaN fails.
            return "gives wrong values or gradients here"
    return None


def _value_and_gradients(rule: Rule, sizes: _Sizes) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(*width: int) -> Tensor:
        return torch.randn(sum(_TRIAL_LENGTHS), sizes.heads, *width, generator=generator).to(sizes.device)

    widths = sizes.key_width, sizes.key_width, sizes.value_width
    query, key, value = (draw(width).to(sizes.dtype).requires_grad_() for width in widths)
    log_decay = F.logsigmoid(draw() + 3).requires_grad_()
    log_beta = F.logsigmoid(draw()).requires_grad_()
    leaves = query, key, value, log_decay, log_beta
    out = rule(*leaves, _TRIAL_LENGTHS)
    gradients = torch.autograd.grad(out, leaves, draw(sizes.value_width).to(out.dtype))
    return [each.detach().float() for each in (out, *gradients)]
