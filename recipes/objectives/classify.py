"""What a classifier is trained for: its labels, its loss and its scores. One class for each `task.objective`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gacc.launcher.errors import InputError
from gacc.recipes.backbones.layers import hits, summed_loss
from gacc.recipes.data.labelled.labels.kinds import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelKind
from gacc.recipes.objectives import metrics

OUTLINE_LABELS = ["0", "1"]
"""Placeholder labels, for a model that is built without reading the rows."""


class Objective(ABC):
    name: ClassVar[str]
    problem_type: ClassVar[str]
    """The objective's name in `transformers`."""
    label_kind: ClassVar[LabelKind]
    outline_labels: ClassVar[list[str]] = OUTLINE_LABELS
    outline_target: ClassVar[Any] = 0

    @abstractmethod
    def collate(self, targets: Sequence[Any], outputs: int) -> Tensor:
        """A batch's labels, with one element for each term of the loss."""

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The sum of the terms whose mean is the loss in `transformers`."""

    @abstractmethod
    def predict(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each row's `predictions` and `labels`, as `score` takes them."""

    @abstractmethod
    def score(self, predictions: Tensor, labels: Tensor) -> dict[str, float]: ...

    def sums(self, logits: Callable[[], Tensor], labels: Tensor) -> dict[str, Tensor]:
        """The metrics that are sums over a batch. `logits` runs the model."""
        return {}

    def fits(self, known: list[str], names: list[str]) -> bool:
        """Whether a head that was trained for the labels `known` serves for `names`."""
        return known == names

    def settings(self, names: list[str]) -> dict[str, Any]:
        """The keys of a `transformers` config that describe the head."""
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "problem_type": self.problem_type,
        }


class SingleLabel(Objective):
    name, problem_type = "single_label", "single_label_classification"
    label_kind = SINGLE_LABEL

    def collate(self, targets: Sequence[Any], outputs: int) -> Tensor:
        return torch.tensor([int(target) for target in targets])

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return summed_loss(logits, labels)

    def sums(self, logits: Callable[[], Tensor], labels: Tensor) -> dict[str, Tensor]:
        return {"accuracy": hits(logits(), labels)}

    def predict(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"predictions": logits.argmax(-1), "labels": labels}

    def score(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return metrics.single_label(predictions, labels)


class MultiLabel(Objective):
    name, problem_type = "multi_label", "multi_label_classification"
    label_kind = MULTI_LABEL
    outline_target = np.zeros(1, np.int64)

    def collate(self, targets: Sequence[Any], outputs: int) -> Tensor:
        labels = np.zeros((len(targets), outputs), np.float32)
        for row, indices in zip(labels, targets, strict=True):
            row[indices] = 1
        return torch.from_numpy(labels)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits.float(), labels.float(), reduction="sum")

    def predict(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"predictions": logits > 0, "labels": labels.bool()}

    def score(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return metrics.multi_label(predictions, labels)


class Regression(Objective):
    name = problem_type = "regression"
    label_kind = REGRESSION
    outline_labels = OUTLINE_LABELS[:1]

    def collate(self, targets: Sequence[Any], outputs: int) -> Tensor:
        return torch.tensor(targets, dtype=torch.float32)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.squeeze(-1).float() - labels).square().sum()

    def predict(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"predictions": logits.squeeze(-1), "labels": labels}

    def score(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return metrics.regression(predictions, labels)

    def fits(self, known: list[str], names: list[str]) -> bool:
        return len(known) == 1


DEFAULT = SingleLabel()
_BY_NAME = {objective.name: objective for objective in (DEFAULT, MultiLabel(), Regression())}


def named(name: object) -> Objective:
    if not isinstance(name, str) or name not in _BY_NAME:
        raise InputError(f"task.objective cannot be {name!r}. Valid: {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
