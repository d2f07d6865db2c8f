"""BatchNorm with the statistics of all the data-parallel ranks' samples.

Unlike `nn.SyncBatchNorm` it runs on a CPU too, makes the host wait for nothing, leaves a filler's sample out, and keeps
the layer's class, so a subclass's own `forward` still runs.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.errors import InputError
from gacc.ops.direct import ReplacedForward
from gacc.ops.torch_private import BatchNormBase


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """The model's BatchNorm layers, by name, with those in TorchScript."""
    return {name: module for name, module in model.named_modules() if _is_batch_norm(module)}


def _is_batch_norm(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "BatchNorm" in getattr(module, "original_name", "")
    return isinstance(module, BatchNormBase)


def in_use(model: nn.Module) -> list[str]:
    """The names of the layers that take their statistics from the batch."""
    return [name for name, layer in layers(model).items() if _uses_the_batch(layer)]


def _uses_the_batch(layer: nn.Module) -> bool:
    return layer.training or getattr(layer, "running_mean", None) is None


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        group.all_reduce(total).wait()
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


class SharedStatistics(TorchFunctionMode):
    """Answers `F.batch_norm` inside a BatchNorm layer. Every rank must call the same layers in the same order."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group
        self._names: list[str] = []
        self.running = 0
        """The number of the layer that is running."""
        self.mismatch: Tensor | None = None
        """On the device: 0, or 1 more than the number of a layer that ran beside another layer of another rank."""
        self.is_on = True
        self.is_filler = False
        """Whether this rank's samples are to be left out."""

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        """Lets a rank run the model by itself meanwhile."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def install(self, model: nn.Module) -> None:
        """Makes the model's layers use the shared statistics. A later call takes in the layers that are new."""
        for name, layer in layers(model).items():
            if isinstance(layer.forward, _Forward):
                continue
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.forward = _Forward(layer, len(self._names), self)
                self._names.append(name)
            elif name in in_use(model):
                raise InputError(
                    f"{name} is a BatchNorm in TorchScript, whose statistics cannot be taken over several ranks. "
                    "Leave it out of the script, put it in eval mode, or train on one rank."
                )

    def explain_mismatch(self) -> InputError:
        number = 0 if self.mismatch is None else int(self.mismatch)
        own_layer = f", this one {self._names[number - 1]}" if number else ""
        return InputError(
            f"The ranks ran different BatchNorm layers{own_layer}, so "
            "their statistics cannot be shared. Call the same layers on every rank, if need be with no rows. Or give "
            "the task the attribute `shared_batch_norm = False`, with which the run depends on the number of ranks."
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            func = self._batch_norm
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        wide = torch.promote_types(input.dtype, torch.float32)
        count, mean, variance = self._statistics(input.to(wide))
        if running_mean is not None and running_var is not None:
            unbiased = variance * count / (count - 1).clamp(min=1)
            # Through `.data`, as torch's own kernel moves no version: an earlier call in eval mode has saved these.
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.detach().to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt()
        if weight is not None:
            scale = scale * weight
        shift = -(mean * scale) if bias is None else bias - mean * scale
        by_channel = [-1] + [1] * (input.dim() - 2)
        output = torch.addcmul(shift.to(wide).view(by_channel), input, scale.to(wide).view(by_channel))
        return output.to(input.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each channel, the number, mean and variance of all the ranks' values, in float64."""
        dims = [0, *range(2, x.dim())]
        if x.numel():
            variance, mean = torch.var_mean(x, dims, correction=0)
        else:  # Zeros with a graph, so that this rank takes part in backward too.
            variance = x.sum(dims)
            mean = x.sum(dims)
        mean = mean.double()
        own_count = 0 if self.is_filler else x.numel() // x.size(1)
        own_sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * own_count
        numbers = torch.stack([torch.full_like(mean, self.running), torch.full_like(mean, self.running**2)])
        sums = _SumOverRanks.apply(torch.cat([own_sums, numbers]), self._group)
        count, total, squares, number_total, number_squares = sums
        self._note_mismatch(number_total[0].detach(), number_squares[0].detach())
        count = count.detach().clamp(min=1)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        return count, mean, variance

    def _note_mismatch(self, total: Tensor, of_squares: Tensor) -> None:
        """Takes the sums of the ranks' layer numbers and of their squares, which show whether all are equal."""
        differ = total.square() != of_squares * self._group.size
        found = differ * (self.running + 1.0)  # On the device, since an `if` would make the host wait.
        self.mismatch = found if self.mismatch is None else torch.maximum(self.mismatch, found)


class _Forward(ReplacedForward):
    """A layer's own `forward`, run under the shared statistics."""

    def __init__(self, layer: Any, number: int, statistics: SharedStatistics) -> None:
        super().__init__(layer)
        self._number = number
        self._statistics = statistics
        self._forward = layer.forward
        if type(layer).forward is nn.SyncBatchNorm.forward:  # It would run collectives of its own.
            self._forward = functools.partial(BatchNormBase.forward, layer)
        self._shared = torch.compiler.disable(self._under_statistics)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._statistics.is_on and _uses_the_batch(self.module):
            return self._shared(*args, **kwargs)
        return self._forward(*args, **kwargs)

    def _under_statistics(self, *args: Any, **kwargs: Any) -> Any:
        self._statistics.running = self._number
        with self._statistics:
            return self._forward(*args, **kwargs)
