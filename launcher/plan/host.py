"""The host memory that a node needs to start and to save. Each of its ranks counts as the fullest."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from gacc.launcher.checkpoint import staging
from gacc.launcher.config.schema import Checkpoint
from gacc.launcher.model import meta
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.records import Host, Memory
from gacc.launcher.plan.render import size
from gacc.launcher.task import Task

FILL_BYTES = 32 << 20
"""The most that a rank holds besides, while it draws its first weights or reads them from files."""


@dataclass(frozen=True)
class HostModel:
    hardware: Hardware
    settings: Checkpoint
    defers: bool
    """Whether the task has a meta build."""
    built: int
    """The bytes that `model()` leaves in host memory."""

    @classmethod
    def of(cls, hardware: Hardware, settings: Checkpoint, task: Task, model: nn.Module) -> "HostModel":
        """Call it before the model's tensors take the working precision."""
        defers = meta.defers(task)
        built = sum(buffer.nbytes for buffer in model.buffers())
        if not defers:
            built += sum(parameter.nbytes for parameter in model.parameters())
        return cls(hardware, settings, defers, built)

    def node(self, memory: Memory, share: int) -> Host:
        """A node's needs, if each rank has `memory` on its device and writes `share` bytes of a checkpoint."""
        start = self.built + FILL_BYTES if self.defers else self.built
        save = self._copy(share) + staging.CHUNK_BYTES
        if self.hardware.device == "cpu":  # A CPU rank keeps the pages that an update frees.
            start += memory.weights + memory.gradients + memory.optimizer
            save += memory.total
        return Host(start * self.hardware.per_node, save * self.hardware.per_node)

    def notes(self, share: int) -> Iterator[str]:
        if not self.defers and self.built > FILL_BYTES:
            yield (
                f"Every rank builds the whole model, {size(self.built)}, in host memory first. If the task has "
                "`initialise(name, shape)`, a rank fills only its share (docs/tasks.md)."
            )
        uncopied = share - self._copy(share)
        if uncopied > 0:
            yield f"In a save, training waits while each rank writes {size(uncopied)}. Raise checkpoint.staging_mb."
        elif self.hardware.device == "cuda" and self.settings.staging_mb == "auto" and share > 1 << 30:
            enough = size(share * self.hardware.per_node / staging.NODE_SHARE)
            yield f"On a node with under {enough} of host memory, a save copies less and training waits for the rest."

    def _copy(self, share: int) -> int:
        """The bytes that a save copies, on a node with memory to spare."""
        limit = staging.limit(self.settings, self.hardware.device, lambda: share / staging.NODE_SHARE)
        return min(share, limit)
