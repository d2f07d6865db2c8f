"""What each rank keeps of the weights, gradients and optimizer state."""

from dataclasses import dataclass
from typing import Protocol

from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.engine.interface import Engine, Setup


class Sharding(Protocol):
    def build(self, setup: Setup) -> Engine:
        """Takes over `setup.tensors`. Called on every rank."""


@dataclass
class Zero:
    stage: int = 1

    def build(self, setup: Setup) -> Engine:
        if self.stage == 3 and setup.mesh.group_size > 1:
            from gacc.launcher.engine.fsdp import FsdpEngine  # Importing FSDP2 takes a second.

            return FsdpEngine(setup)
        return FlatEngine(setup, min(self.stage, 2))
