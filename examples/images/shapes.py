"""An image classifier with augmentation, a metric over the whole evaluation set, and a callback."""

import math
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

Batch = dict[str, Tensor]
Sample = tuple[Tensor, int]

SIDE = 20
CLASSES = ("disc", "ring", "square", "cross")


def draw(label: int, noise: float, generator: torch.Generator) -> Tensor:
    """A noisy picture of a shape, of a random size, place and angle."""
    left, top, turn, size = torch.rand(4, generator=generator).tolist()
    axis = torch.linspace(-1, 1, SIDE)
    point = torch.complex(*torch.meshgrid(axis + 0.5 * left - 0.25, axis + 0.5 * top - 0.25, indexing="xy"))
    point = point * complex(math.cos(math.tau * turn), math.sin(math.tau * turn)) / (0.45 + 0.25 * size)
    x, y, radius = point.real.abs(), point.imag.abs(), point.abs()
    masks = radius < 1, (radius < 1) & (radius > 0.55), x.maximum(y) < 0.85, (x.minimum(y) < 0.3) & (radius < 1.1)
    return (masks[label] + noise * torch.randn(SIDE, SIDE, generator=generator))[None]


class Pictures(Dataset[Sample]):
    def __init__(self, count: int, noise: float, seed: int, augment: bool) -> None:
        # Every rank builds the task, so the data must come out the same each time.
        generator = torch.Generator().manual_seed(seed)
        self.images = [draw(index % len(CLASSES), noise, generator) for index in range(count)]
        self.augment = augment

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        image = self.images[index]
        if self.augment:  # gacc seeds the global generators for each sample, anew in each epoch.
            image = image.rot90(random.randrange(4), (1, 2)).roll(torch.randint(-2, 3, (2,)).tolist(), (1, 2))
            image = image.flip(2) if random.random() < 0.5 else image
        return image, index % len(CLASSES)


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    # GroupNorm, since BatchNorm would make the result depend on the size of a micro-batch.
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(4, outputs), nn.GELU())


def _auc(scores: Tensor, is_positive: Tensor) -> float:
    """How often a positive row scores above a negative one, where a tie counts half."""
    return ((scores[is_positive, None] - scores[~is_positive]).sign().mean().item() + 1) / 2


class Shapes:
    def __init__(self, width: int = 16, noise: float = 0.4, pictures: int = 400) -> None:
        self.width, self.noise, self.pictures = width, noise, pictures

    def model(self) -> nn.Module:
        width = self.width
        blocks = _block(1, width, 1), _block(width, 2 * width, 2), _block(2 * width, 2 * width, 2)
        return nn.Sequential(*blocks, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(2 * width, len(CLASSES)))

    def dataset(self, split: str) -> Pictures:
        is_training = split == "train"
        return Pictures(self.pictures, self.noise, seed=int(is_training), augment=is_training)

    def collate(self, samples: list[Sample], seeds: list[int]) -> Batch:
        images, labels = zip(*samples, strict=True)
        return {"images": torch.stack(images), "labels": torch.tensor(labels)}

    def count(self, batch: Batch) -> int:
        return len(batch["labels"])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch["images"]).float(), batch["labels"], reduction="sum")

    def predict(self, model: nn.Module, batch: Batch) -> Batch:
        return {"chances": model(batch["images"]).float().softmax(-1), "labels": batch["labels"]}

    def score(self, outputs: Batch) -> dict[str, float]:
        chances, labels = outputs["chances"], outputs["labels"]
        each = [_auc(chances[:, label], labels == label) for label in range(len(CLASSES))]
        return {"auc": sum(each) / len(each), "accuracy": (chances.argmax(-1) == labels).float().mean().item()}


class Gap:
    """Logs how far the held-out loss lies above the training loss since the last evaluation."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_update(self, run: Any, row: dict[str, Any]) -> None:
        self.losses.append(row["loss"])

    def on_eval(self, run: Any, row: dict[str, Any]) -> None:
        run.log(gap=row["eval_loss"] - sum(self.losses) / len(self.losses))
        self.losses = []

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]
