"""What each rank keeps of the weights, gradients and optimizer state."""

from dataclasses import dataclass
from typing import Protocol

from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.engine.interface import Engine, Setup, fill_engine
from gacc.launcher.engine.layout import EngineLayout, lay_out_engine
from gacc.launcher.engine.sharded import ShardedEngine
from gacc.launcher.model.weights import ModelWeights


class Sharding(Protocol):
    def build(self, setup: Setup) -> Engine:
        """Returns an engine that has taken over `setup.tensors`, with the model's weights. Called on every rank."""


@dataclass
class Zero:
    """The four ZeRO stages. The launcher calls `lay_out` and `allocate` apart, unless a subclass overrides `build`."""

    stage: int = 1

    def lay_out(self, setup: Setup) -> EngineLayout:
        return lay_out_engine(setup, self.stage)

    def allocate(self, setup: Setup, layout: EngineLayout) -> Engine:
        """An engine whose weights are yet to be filled."""
        if layout.shards:
            return ShardedEngine(setup, layout)
        return FlatEngine(setup, layout.zero_stage, layout=layout)

    def build(self, setup: Setup) -> Engine:
        layout = self.lay_out(setup)
        source = ModelWeights(setup.root.model, layout.all_buckets, setup.mesh, setup.config.offload.optimizer)
        engine = self.allocate(setup, layout)
        fill_engine(engine, setup.root.model, source)
        engine.publish()
        return engine
