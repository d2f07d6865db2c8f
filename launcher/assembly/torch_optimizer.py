"""Building a `torch.optim` class as the optimizer, and refusing one that cannot work on each tensor alone."""

import inspect
from collections.abc import Sequence

import torch

from gacc.launcher.checkpoint import objects
from gacc.launcher.config import plugins, schema
from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.ops.layout import TensorSpec
from gacc.ops.torch_optimizer import TorchOptimizer


def adapt(kind: type[torch.optim.Optimizer], settings: schema.Optimizer, seed: int) -> TorchOptimizer:
    where = f"optimizer._target_={settings.target}"
    needs = [p.name for p in inspect.signature(kind.step).parameters.values() if p.default is p.empty]
    if "closure" in needs:
        raise InputError(
            f"{where} needs a closure, to compute the loss again within its step. gacc gives an optimizer one "
            "gradient an update. Choose a class with a plain step()."
        )
    arguments = plugins.arguments(settings, "optimizer", kind, params=None)
    arguments.pop("params", None)
    if "lr" not in arguments:
        raise InputError(f"{where} takes no argument lr, so it cannot follow optimizer.lr and the schedule.")
    # YAML has no tuples, which such classes expect for `betas`.
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    return TorchOptimizer(kind, arguments, seed)


def shown(optimizer: TorchOptimizer) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in optimizer.arguments.items())
    return f"{optimizer.kind.__name__}({arguments})"


def try_out(optimizer: object, tensors: Sequence[TensorSpec], device: torch.device) -> None:
    """Has a `torch.optim` class update small tensors with as many dimensions as the model's have."""
    if not isinstance(optimizer, TorchOptimizer):
        return
    call = shown(optimizer)
    examples = {len(tensor.shape): tensor for tensor in tensors}
    for dimensions, tensor in examples.items():
        try:
            objects.to_text(optimizer.trial_state(dimensions, device))
            is_coupled = optimizer.couples_tensors(dimensions, device)
        except objects.Unstorable as error:
            raise InputError(f"The state of {call} cannot be saved: it {error}.") from None
        except Exception as error:
            raise InputError(
                f"The optimizer {call} fails on a tensor like {tensor.name}, of shape {tensor.shape}, with a dense "
                f"gradient and a plain step(): {first_line(error)}. Change its arguments, or choose another class."
            ) from None
        if is_coupled:
            raise InputError(
                f"{call} makes one tensor's update depend on the others, as a norm over all the gradients does, and "
                "gacc gives it one tensor at a time. Turn that off in its arguments: clip.max_norm clips globally."
            )
