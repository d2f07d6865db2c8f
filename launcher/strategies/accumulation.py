"""How an update's samples are divided among ranks and micro-batches."""

from dataclasses import dataclass
from typing import Literal, Protocol


class Accumulation(Protocol):
    def split(self, samples: int, ranks: int) -> list[list[int]]:
        """For each rank, the sizes of its micro-batches. They add up to `samples`; any may be 0."""


def divide(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@dataclass
class EvenSplit:
    steps: int | Literal["auto"] = "auto"
    micro_batch: int = 16

    def split(self, samples: int, ranks: int) -> list[list[int]]:
        shares = divide(samples, ranks)
        steps = -(-shares[0] // self.micro_batch) if self.steps == "auto" else min(self.steps, max(shares[0], 1))
        return [divide(share, steps) for share in shares]
