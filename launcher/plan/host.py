"""The host memory that a node needs to start and to save. Each of its ranks counts as the fullest."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from gacc.launcher.checkpoint import staging
from gacc.launcher.config.schema import Checkpoint
from gacc.launcher.model import meta
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.records import Host, Stage
from gacc.launcher.plan.render import size
from gacc.launcher.task import Task

FILL_BYTES = 32 << 20
"""The most that a rank holds besides, while it draws its first weights or reads them from files."""


@dataclass(frozen=True)
class HostModel:
    settings: Checkpoint
    defers: bool
    """Whether the task has a meta build."""
    built: int
    """The bytes that `model()` leaves in host memory."""

    @classmethod
    def of(cls, settings: Checkpoint, task: Task, model: nn.Module) -> "HostModel":
        """Call it before the model's tensors take the working precision."""
        defers = meta.defers(task)
        built = sum(buffer.nbytes for buffer in model.buffers())
        if not defers:
            built += sum(parameter.nbytes for parameter in model.parameters())
        return cls(settings, defers, built)

    def node(self, hardware: Hardware, stage: Stage, share: int) -> Host:
        """A node's needs, if each rank writes `share` bytes of a checkpoint."""
        start = stage.offloaded + self.built
        if self.defers:
            start += FILL_BYTES
        save = stage.offloaded + self._copy(hardware, share) + staging.CHUNK_BYTES
        needed = start
        if hardware.device == "cpu":  # A CPU rank keeps the pages that an update frees.
            start += stage.memory.resident
            save += stage.memory.total
            needed = max(start, save)
        return Host(*(each * hardware.per_node for each in (start, save, stage.offloaded, needed)))

    def notes(self, hardware: Hardware, stage: Stage, share: int) -> Iterator[str]:
        if not self.defers and self.built > FILL_BYTES:
            yield (
                f"Every rank builds the whole model, {size(self.built)}, in host memory first. If the task has "
                "`initialise(name, shape)`, a rank fills only its share (docs/tasks.md)."
            )
        uncopied = share - self._copy(hardware, share)
        if uncopied > 0:
            yield f"In a save, training waits while each rank writes {size(uncopied)}. Raise checkpoint.staging_mb."
        elif hardware.device == "cuda" and self.settings.staging_mb == "auto" and share > 1 << 30:
            enough = size((stage.offloaded + share / staging.NODE_SHARE) * hardware.per_node)
            yield f"On a node with under {enough} of host memory, a save copies less and training waits for the rest."

    def _copy(self, hardware: Hardware, share: int) -> int:
        """The bytes that a save copies, on a node with memory to spare."""
        limit = staging.limit(self.settings, hardware.device, lambda: share / staging.NODE_SHARE)
        return min(share, limit)
