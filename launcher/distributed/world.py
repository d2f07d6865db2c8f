"""One rank's view of the job."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """All the ranks of a job. With several, the default process group exists: NCCL on GPUs, gloo on CPUs."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    timeout: timedelta = timedelta(minutes=10)
    host: dist.ProcessGroup | None = None
    """A gloo group over all ranks, for Python objects. Its time-out is days, so a rank may wait here
    while another tokenises a corpus. None with one rank."""

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. Also a barrier."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, in rank order. The others get nothing."""
        if self.size == 1:
            return [value]
        if self.rank != 0:
            dist.gather_object(value, None, dst=0, group=self.host)
            return []
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values, dst=0, group=self.host)
        return values

    def broadcast_object(self, value: T) -> T:
        """Returns rank 0's `value` on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.host)
        return box[0]
