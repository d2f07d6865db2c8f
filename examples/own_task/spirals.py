"""Tell three spirals apart. From the repository's root:

gacc train --config-dir examples/own_task +recipe=spirals
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Batch = dict[str, Tensor]
Sample = tuple[Tensor, Tensor]
ARMS = 3


class Spirals:
    def __init__(self, width: int, noise: float) -> None:
        self.width = width
        self.noise = noise

    def model(self) -> nn.Module:
        width = self.width
        return nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, ARMS))

    def dataset(self, split: str) -> list[Sample]:
        # Every rank builds the task, so the data must come out the same each time.
        size, seed = (3000, 0) if split == "train" else (300, 1)
        radius = 0.3 + 2 * torch.rand(size, generator=torch.Generator().manual_seed(seed))
        labels = torch.arange(size) % ARMS
        angle = 2 * radius + 2 * torch.pi * labels / ARMS
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        return list(zip(points, labels, strict=True))

    def collate(self, samples: list[Sample], seeds: list[int]) -> Batch:
        # Noise drawn from each sample's own seed is the same on any number of ranks.
        noise = torch.stack([torch.randn(2, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        points, labels = (torch.stack(column) for column in zip(*samples, strict=True))
        return {"points": points + self.noise * noise, "labels": labels}

    def count(self, batch: Batch) -> int:
        return len(batch["labels"])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch["points"]).float(), batch["labels"], reduction="sum")

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"accuracy": (model(batch["points"]).argmax(-1) == batch["labels"]).sum()}
