"""Any `torch.optim.Optimizer` class, on the route to whole tensors.

A tensor's weights and gradient go to its owner, which keeps its state and sends the new weights back. Each tensor has
an instance of the class to itself, so the result does not depend on which tensors share an owner.
"""

import inspect
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gacc.ops.layout import TensorSpec
from gacc.ops.link import HostLink, Link
from gacc.ops.parked_state import ParkedState
from gacc.ops.shard import Piece, Rule, Shard, Update
from gacc.ops.torch_private import tree_leaves
from gacc.ops.whole import WholeTensors, Work

Instance = torch.optim.Optimizer

_SMALLEST_SIDE = 3
"""A trial tensor's first size. Each further dimension is one longer, so its state's shapes show which they follow."""


class TorchOptimizer:
    moments: tuple[str, ...] = ()
    """No moment lies beside the pieces: `instances` hold the state."""

    def __init__(self, kind: type[Instance], arguments: Mapping[str, Any], seed: int = 0) -> None:
        self.kind = kind
        self.arguments = arguments
        self._seed = seed
        self.instances: dict[str, Instance] = {}
        """An optimizer for each tensor that this rank owns, from its first update on."""
        self._parked: dict[str, ParkedState] = {}
        """Under `offload.optimizer`, the state of each instance."""
        self._trials: dict[int, dict[str, Any]] = {}
        self._settings: set[str] = set()
        """The names of the arguments of the class and of its parents."""
        for parent in kind.__mro__:
            if issubclass(parent, Instance):
                self._settings.update(inspect.signature(parent).parameters)

    def whole_cost(self, tensor: TensorSpec) -> int:
        return tensor.numel

    def step(self, shard: Shard, update: Update) -> None:
        assert shard.whole is not None
        route(shard.whole, update.used, update.grad_scale, partial(self._step_whole, shard, update))

    def _step_whole(
        self, shard: Shard, update: Update, tensors: Sequence[TensorSpec], weights: Tensor, grads: Tensor
    ) -> Tensor:
        generator = torch.cuda.default_generators[weights.get_device()] if weights.is_cuda else torch.default_generator
        for tensor, weight, grad in zip(tensors, weights, grads, strict=True):
            # A class that adds noise then draws the same on any owner.
            generator.manual_seed(zlib.crc32(f"{self._seed} {update.step} {tensor.name}".encode()))
            rule = shard.rules[tensor.name]
            if tensor.name not in self.instances:
                self._add(tensor.name, self._build([weight], rule), shard.link)
            instance = self.instances[tensor.name]
            group = instance.param_groups[0]
            group["lr"] = update.lr * rule.lr_multiplier
            (parameter,) = group["params"]
            parameter.data = weight
            parameter.grad = grad
            if tensor.name in self._parked:
                self._parked[tensor.name].fetch()
            instance.step()
            weight.copy_(parameter.detach())  # Costs nothing unless the class gave the parameter other memory.
            self._put_away(tensor.name, weight)
        return weights

    def _add(self, name: str, instance: Instance, link: Link) -> None:
        self.instances[name] = instance
        if isinstance(link, HostLink):
            self._parked[name] = ParkedState(instance, link)

    def _put_away(self, name: str, weight: Tensor) -> None:
        """Lets go of a tensor's whole weights and gradient until its next update, and parks its offloaded state."""
        (parameter,) = self.instances[name].param_groups[0]["params"]
        parameter.grad = None
        parameter.data = parameter.new_empty(0)
        if name in self._parked:
            self._parked[name].park(weight)

    def _build(self, weights: Iterable[Tensor], rule: Rule) -> Instance:
        instance = self.kind([nn.Parameter(weight) for weight in weights], **self.arguments)
        group = instance.param_groups[0]
        if not rule.decays and "weight_decay" in group:
            group["weight_decay"] = 0.0
        return instance

    def state_of(self, name: str) -> dict[str, Any]:
        """A tensor's `state_dict()`, less the settings that the config gives."""
        saved = self.instances[name].state_dict()
        group = {key: value for key, value in saved["param_groups"][0].items() if key not in self._settings}
        return saved | {"param_groups": [group]}

    def restore(self, tensor: TensorSpec, saved: Mapping[str, Any], shard: Shard) -> None:
        """Gives a tensor the state that `state_of` returned."""
        weight = torch.zeros(tensor.shape, device=shard.device)
        instance = self._build([weight], shard.rules[tensor.name])
        self._add(tensor.name, instance, shard.link)
        group = instance.state_dict()["param_groups"][0] | saved["param_groups"][0]
        instance.load_state_dict({**saved, "param_groups": [group]})
        self._put_away(tensor.name, weight)
        shard.link.wait()

    def trial_state(self, dimensions: int, device: torch.device | str = "cpu") -> dict[str, Any]:
        """The state of a small tensor of that many dimensions, after a few updates. Raises whatever the class does."""
        if dimensions not in self._trials:
            (instance,) = self._trial(dimensions, device, together=True, count=1)
            self._trials[dimensions] = instance.state_dict()["state"].get(0, {})
        return self._trials[dimensions]

    def state_bytes(self, tensor: TensorSpec) -> int:
        """The size of a tensor's state, going by that of a small one."""
        sides = _trial_shape(len(tensor.shape))
        real_size = {math.prod(sides): tensor.numel} | dict(zip(sides, tensor.shape, strict=True))
        total = 0
        for leaf in tree_leaves(self.trial_state(len(sides))):
            if isinstance(leaf, Tensor):
                total += leaf.itemsize * math.prod(real_size.get(size, size) for size in leaf.shape)
        return total

    def couples_tensors(self, dimensions: int, device: torch.device) -> bool:
        """Whether one tensor's update depends on the others, as it does under a norm over all the gradients."""
        joint = _parameters(self._trial(dimensions, device, together=True, count=2))
        apart = _parameters(self._trial(dimensions, device, together=False, count=2))
        return not all(torch.allclose(a, b, 1e-5, 1e-7, equal_nan=True) for a, b in zip(joint, apart, strict=True))

    def _trial(self, dimensions: int, device: torch.device | str, together: bool, count: int) -> list[Instance]:
        """Updates `count` small tensors three times, under one instance `together`, or under one each."""
        torch.manual_seed(0)
        weights = [torch.randn(_trial_shape(dimensions), device=device) * 0.01 for _ in range(count)]
        groups = [weights] if together else [[weight] for weight in weights]
        instances = [self._build(group, Rule()) for group in groups]
        for number in range(1, 4):
            for place, parameter in enumerate(_parameters(instances)):
                parameter.grad = torch.randn_like(parameter) * number ** (1 + 3 * place)
            for instance in instances:
                instance.param_groups[0]["lr"] = 0.01
                instance.step()
        return instances


def route(whole: WholeTensors, used: Set[str], grad_scale: float, work: Work) -> None:
    """Has `work(tensors, weights, gradients)` give the new masters, on each tensor's owner."""

    def read_masters(pieces: Sequence[Piece], out: Tensor) -> None:
        torch.cat(whole.link.fetch([piece.master for piece in pieces]), out=out)

    def read_gradients(pieces: Sequence[Piece], out: Tensor) -> None:
        torch.cat([piece.grad for piece in pieces], out=out).mul_(grad_scale)

    def write_masters(pieces: Sequence[Piece], results: Tensor) -> None:
        masters = [piece.master for piece in pieces]
        whole.link.store(masters, results.split([len(master) for master in masters]))

    whole.apply(used, torch.float32, [read_masters, read_gradients], work, write_masters)


def _trial_shape(dimensions: int) -> tuple[int, ...]:
    return tuple(range(_SMALLEST_SIDE, _SMALLEST_SIDE + dimensions))


def _parameters(instances: Iterable[Instance]) -> list[Tensor]:
    return [parameter for instance in instances for parameter in instance.param_groups[0]["params"]]
