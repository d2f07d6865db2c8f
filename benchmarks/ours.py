"""gacc as a trainer to be timed."""

from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.workload import DECAY, LR, Workload
from gacc.launcher.assemble import assemble
from gacc.launcher.cluster.world import World
from gacc.launcher.config.load import from_dict


class Running:
    def __init__(self, tree: dict[str, Any], world: World) -> None:
        self.job = assemble(from_dict(tree), world)
        self._stream = self.job.train.stream(0, self.job.batch_size)
        self._done = 0

    def __call__(self) -> float:
        attempt = self.job.loop.step(next(self._stream), self._done)
        self._done += attempt.applied
        return attempt.totals.loss

    def settle(self) -> None:
        """The last update's gathers belong to the turn that started them."""
        self.job.loop.engine.wait()
        if self.job.mesh.world.device.type == "cuda":
            torch.cuda.synchronize()


@dataclass
class Gacc:
    tree: dict[str, Any]

    def __call__(self, world: World) -> Running:
        return Running(self.tree, world)


def gacc(work: Workload, stage: int, optimizer: str = "AdamW", **nodes: Any) -> Gacc:
    tree = work.keys() | nodes
    tree["optimizer"] = {"_target_": f"gacc.ops.optimizers.{optimizer}", "lr": LR, "weight_decay": DECAY}
    tree["sharding"] = {"stage": stage} | nodes.get("sharding", {})
    return Gacc(tree)
