"""Labelled rows for each objective, and the scores that scikit-learn and SciPy give."""

import random

import numpy as np
import pytest

from tests.recipes.samples import BAD, GOOD

OBJECTIVES = ("single_label", "multi_label", "regression")


def pairs(objective, count, seed=0):
    """Rows of two texts, some too long for 16 tokens, whose label follows from the words of each."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        marks = [draw.randrange(2) for _ in range(2)]
        text, other = (" ".join(draw.choices((BAD, GOOD)[mark], k=draw.randint(1, 12))) for mark in marks)
        label = {
            "single_label": ("neither", "one", "both")[sum(marks)],
            "multi_label": [
                name for name, on in zip(("first", "second", "same"), [*marks, all(marks)], strict=True) if on
            ],
            "regression": marks[0] - 0.5 * marks[1] + 0.25 * draw.randrange(2),
        }
        rows.append({"text": text, "other": other, "label": label[objective]})
    return rows


def their_scores(objective, predictions, labels):
    metrics, stats = pytest.importorskip("sklearn.metrics"), pytest.importorskip("scipy.stats")
    predictions, labels = np.asarray(predictions), np.asarray(labels)
    if objective == "regression":
        predictions, labels = predictions.astype(float), labels.astype(float)
        return {
            "pearson": stats.pearsonr(predictions, labels).statistic,
            "spearman": stats.spearmanr(predictions, labels).statistic,
            "mae": metrics.mean_absolute_error(labels, predictions),
        }
    f1 = metrics.f1_score(labels, predictions, average="macro")
    if objective == "single_label":
        return {"f1": f1, "matthews": metrics.matthews_corrcoef(labels, predictions)}
    micro_f1 = metrics.f1_score(labels, predictions, average="micro")
    return {"f1": f1, "micro_f1": micro_f1, "exact_match": metrics.accuracy_score(labels, predictions)}
