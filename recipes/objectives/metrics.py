"""Scores of a whole evaluation set, as scikit-learn and SciPy define them. They are computed in float64."""

import math

import torch
from torch import Tensor


def single_label(predictions: Tensor, labels: Tensor) -> dict[str, float]:
    """Macro F1 and Matthews correlation of class indices. A class that neither holds does not count."""
    classes = int(torch.maximum(predictions, labels).max()) + 1
    right = labels[predictions == labels].bincount(minlength=classes).double()
    predicted = predictions.bincount(minlength=classes).double()
    true = labels.bincount(minlength=classes).double()
    rows = len(labels)
    covariance = right.sum() * rows - predicted @ true
    variances = (rows**2 - predicted @ predicted) * (rows**2 - true @ true)
    return {
        "f1": _f1(right, predicted, true)[predicted + true > 0].mean().item(),
        "matthews": (covariance / variances.sqrt()).item() if variances else 0.0,
    }


def multi_label(predictions: Tensor, labels: Tensor) -> dict[str, float]:
    """Macro F1, micro F1 and the share of wholly right rows, of two boolean tables [rows, labels]."""
    right = (predictions & labels).count_nonzero(0).double()
    predicted = predictions.count_nonzero(0).double()
    true = labels.count_nonzero(0).double()
    return {
        "f1": _f1(right, predicted, true).mean().item(),
        "micro_f1": _f1(right.sum(), predicted.sum(), true.sum()).item(),
        "exact_match": (predictions == labels).all(1).double().mean().item(),
    }


def regression(predictions: Tensor, labels: Tensor) -> dict[str, float]:
    """Pearson's and Spearman's correlation, and the mean absolute error. A constant column has no correlation."""
    predictions = predictions.double()
    labels = labels.double()
    return {
        "pearson": _correlation(predictions, labels),
        "spearman": math.nan if predictions.isnan().any() else _correlation(_ranks(predictions), _ranks(labels)),
        "mae": (predictions - labels).abs().mean().item(),
    }


def _f1(right: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
    return 2 * right / (predicted + true).clamp(min=1)


def _correlation(x: Tensor, y: Tensor) -> float:
    if x.min() == x.max() or y.min() == y.max():
        return math.nan
    x = x - x.mean()
    y = y - y.mean()
    return float((x @ y / (x.norm() * y.norm())).clamp(-1, 1))


def _ranks(values: Tensor) -> Tensor:
    """Each value's rank, from 1. Equal values share the mean of theirs."""
    _, places, counts = torch.unique(values, return_inverse=True, return_counts=True)
    ranks: Tensor = counts.cumsum(0) - (counts.double() - 1) / 2
    return ranks[places]
