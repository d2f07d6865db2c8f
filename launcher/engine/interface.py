"""What the step asks of an engine, and what an engine is built from."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.collectives import Group
from gacc.launcher.distributed.mesh import Mesh
from gacc.launcher.engine.guarded import GuardedParameter
from gacc.launcher.model.first_weights import WeightSource
from gacc.launcher.model.root import Root
from gacc.launcher.model.weights import fill
from gacc.launcher.task import Batch
from gacc.ops.layout import TensorSpec
from gacc.ops.shard import Piece


class Bucketing(Protocol):
    def group(self, tensors: Sequence[TensorSpec], itemsize: int) -> list[list[TensorSpec]]:
        """Puts each tensor in one group of one dtype. Groups are reduced in the order returned.

        `tensors` is in backward order, and `itemsize` is the bytes in one element of a gradient.
        """


@dataclass(frozen=True)
class Setup:
    """What a `Sharding` builds an engine from."""

    config: Config
    mesh: Mesh
    root: Root
    """The root module. Its model is as the task made it: the engine moves it to the device."""
    tensors: Sequence[TensorSpec]
    """The trainable parameters, in backward order."""
    blocks: Sequence[nn.Module]
    compiled: Sequence[nn.Module]
    bucketing: Bucketing
    example: Callable[[], Batch]
    """Collates the first training sample."""
    elsewhere: Collection[str] = ()
    """In a pipeline, the parameters that only other stages hold."""


class Engine(Protocol):
    pieces: list[Piece]
    """This rank's part of the state. After `finish`, each `grad` is the sum over all ranks."""
    group: Group
    """The ranks whose pieces together make one copy of the state."""
    lockstep: bool
    """Whether every rank must run a forward whenever any rank does."""
    path: int
    """Under lockstep, a checksum below 2^16 of the blocks that have run so far. All ranks must have the same."""
    summary: dict[str, str]
    """Lines for the summary that a run opens with."""

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        """Backpropagates one micro-batch. Every rank calls it for each, with `output` None for an empty one."""

    def local_gradients(self) -> dict[str, Tensor]:
        """This rank's unreduced gradients, for `clip.after_reduce=false`."""

    def finish(self) -> set[str]:
        """Completes the reductions. Returns the parameters that this rank had a gradient for."""

    def publish(self) -> None:
        """Starts sending the updated pieces to the ranks that need them."""

    def wait(self) -> None:
        """Returns when the model's weights are current."""


def is_sharded(tensor: Tensor) -> bool:
    """Whether this rank holds only a part of a parameter, as at stage 3."""
    return isinstance(tensor, GuardedParameter) and tensor.guard.shards is not None


def local_part(tensor: Tensor) -> tuple[int, Tensor]:
    """The offset of this rank's first element of one of its model's tensors, and its elements, flattened."""
    if isinstance(tensor, GuardedParameter) and tensor.guard.shards is not None:
        return tensor.guard.shards[id(tensor)]
    return 0, tensor.detach().reshape(-1)


@torch.no_grad()
def fill_engine(engine: Engine, model: nn.Module, *sources: WeightSource) -> None:
    """Gives an engine's pieces, and this rank's part of the frozen parameters, the values that `sources` have."""
    for source in sources:
        fill(engine.pieces, source)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad and parameter.layout == torch.strided and parameter.is_contiguous():
                source.fill(name, *local_part(parameter))
