"""BatchNorm with the statistics of all the data-parallel ranks' samples.

Unlike `nn.SyncBatchNorm` it runs on a CPU too, makes the host wait for nothing, leaves a filler's sample out, and keeps
the layer's class, so a subclass's own `forward` still runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.errors import InputError


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """The model's BatchNorm layers, by name, with those in TorchScript."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm)
        or (isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in getattr(module, "original_name", ""))
    }


def in_use(model: nn.Module) -> list[str]:
    """The names of the layers that take their statistics from the batch."""
    return [name for name, layer in layers(model).items() if layer.training or _running_mean(layer) is None]


def _running_mean(layer: nn.Module) -> Tensor | None:
    return getattr(layer, "running_mean", None)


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
        return InputError(
            f"The ranks ran different BatchNorm layers{f', this one {self._names[number - 1]}' if number else ''}, so "
            "their statistics cannot be shared. Call the same layers on every rank, if need be with no rows. Or give "
            "the task the attribute `shared_batch_norm = False`, with which the run depends on the number of ranks."
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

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
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (input.dim() - 2))
        return torch.addcmul(shift.to(wide).view(shape), input, scale.to(wide).view(shape)).to(input.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each channel, the number, mean and variance of all the ranks' values, in float64."""
        dims = [0, *range(2, x.dim())]
        variance, mean = torch.var_mean(x, dims, correction=0) if x.numel() else (x.sum(dims), x.sum(dims))
        mean = mean.double()
        own_count = 0 if self.is_filler else x.numel() // x.size(1)
        own = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * own_count
        numbers = torch.stack([torch.full_like(mean, self.running), torch.full_like(mean, self.running**2)])
        count, total, squares, *sums = _SumOverRanks.apply(torch.cat([own, numbers]), self._group)
        self._note_mismatch(sums[0][0].detach(), sums[1][0].detach())
        count = count.detach().clamp(min=1)
        mean = total / count
        return count, mean, (squares / count - mean.square()).clamp(min=0)

    def _note_mismatch(self, total: Tensor, of_squares: Tensor) -> None:
        """Takes the sums of the ranks' layer numbers and of their squares, which show whether all are equal."""
        found = (total.square() != of_squares * self._group.size) * (self.running + 1.0)
        self.mismatch = found if self.mismatch is None else torch.maximum(self.mismatch, found)


class _Forward:
    """A layer's own `forward`, run under the shared statistics."""

    def __init__(self, layer: Any, number: int, statistics: SharedStatistics) -> None:
        self._layer, self._number, self._statistics = layer, number, statistics
        is_torchs_own = type(layer).forward is nn.SyncBatchNorm.forward
        self._forward = functools.partial(_BatchNorm.forward, layer) if is_torchs_own else layer.forward
        self._shared = torch.compiler.disable(self._under_statistics)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Copies and pickles as the ordinary forward."""
        return functools.partial, (type(self._layer).forward, self._layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._statistics.is_on and (self._layer.training or _running_mean(self._layer) is None):
            return self._shared(*args, **kwargs)
        return self._forward(*args, **kwargs)

    def _under_statistics(self, *args: Any, **kwargs: Any) -> Any:
        self._statistics.running = self._number
        with self._statistics:
            return self._forward(*args, **kwargs)
