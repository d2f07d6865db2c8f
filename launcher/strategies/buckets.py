"""Which gradients are reduced together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gacc.ops.layout import TensorSpec, group_by_size


class Bucketing(Protocol):
    def group(self, tensors: Sequence[TensorSpec], itemsize: int) -> list[list[TensorSpec]]:
        """Puts each tensor in one group of one dtype. Groups are reduced in the order returned.

        `tensors` is in backward order, and `itemsize` is the bytes in one element of a gradient.
        """


@dataclass
class BySize:
    size_mb: float = 25.0

    def group(self, tensors: Sequence[TensorSpec], itemsize: int) -> list[list[TensorSpec]]:
        return group_by_size(tensors, int(self.size_mb * 2**20) // itemsize)
