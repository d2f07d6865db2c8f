"""Which gradients are reduced together."""

from collections.abc import Sequence
from dataclasses import dataclass

from gacc.launcher.engine.interface import Bucketing
from gacc.ops.layout import TensorSpec, group_by_size

__all__ = ["Bucketing", "BySize"]


@dataclass
class BySize:
    size_mb: float = 25.0

    def group(self, tensors: Sequence[TensorSpec], itemsize: int) -> list[list[TensorSpec]]:
        size_bytes = int(self.size_mb * 2**20)
        return group_by_size(tensors, size_bytes // itemsize)
