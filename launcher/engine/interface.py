"""What the loop asks of an engine, and what an engine is built from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from gacc.launcher.cluster.collectives import Group
from gacc.launcher.cluster.mesh import Mesh
from gacc.launcher.config.schema import Config
from gacc.launcher.model.root import Root
from gacc.launcher.strategies.buckets import Bucketing
from gacc.launcher.task import Batch
from gacc.ops.layout import TensorSpec
from gacc.ops.shard import Piece


@dataclass(frozen=True)
class Setup:
    config: Config
    mesh: Mesh
    root: Root
    """Its model is as the task made it: the engine moves it to the device."""
    tensors: Sequence[TensorSpec]
    """The trainable parameters, in backward order."""
    blocks: Sequence[nn.Module]
    compiled: Sequence[nn.Module]
    bucketing: Bucketing
    example: Callable[[], Batch]
    """Collates the first training sample."""


class Engine(Protocol):
    pieces: list[Piece]
    """This rank's part of the state. After `finish`, each `grad` is the sum over all ranks."""
    group: Group
    """The ranks whose pieces together make one copy of the state."""
    lockstep: bool
    """Whether every rank must run a forward whenever any rank does."""
    path: int
    """Under lockstep, a checksum below 2^16 of the blocks run so far: all ranks must have the same."""
    summary: dict[str, str]
    """Lines for the opening plan."""

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        """Once for each micro-batch, on every rank. `output` is None for an empty one."""

    def local_gradients(self) -> dict[str, Tensor]:
        """This rank's unreduced gradients, for `clip.after_reduce=false`."""

    def finish(self) -> set[str]:
        """Completes the reductions. Returns the parameters that this rank had a gradient for."""

    def publish(self) -> None:
        """Starts sending the updated pieces to the ranks that need them."""

    def wait(self) -> None:
        """Returns when the model's weights are current."""


def local_part(tensor: Any) -> tuple[int, Tensor]:
    """This rank's elements of a tensor, flattened, and the offset of the first. Stage 3 splits by rows."""
    if not hasattr(tensor, "device_mesh"):
        return 0, tensor.detach().reshape(-1)
    mesh = tensor.device_mesh
    rows = -(-tensor.shape[0] // mesh.size())
    first = min(rows * mesh.get_local_rank(), tensor.shape[0])
    return first * math.prod(tensor.shape[1:]), tensor._local_tensor.detach().view(-1)
