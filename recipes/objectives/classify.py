"""Predicting the labels of rows: one class, several classes, or a number."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gacc.launcher.task import Batch
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.outputs import Outputs, summed_cross_entropy
from gacc.recipes.backbones.spec import Classes, Workload
from gacc.recipes.data.corpora import labelled_corpus
from gacc.recipes.data.labelled.corpus import LabelledCorpus
from gacc.recipes.data.labelled.labels.kinds import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelKind
from gacc.recipes.data.run_assets import RunAssets
from gacc.recipes.objectives import batches, metrics
from gacc.recipes.objectives.batches import Ids
from gacc.recipes.objectives.objective import Context, Objective
from gacc.recipes.settings import Data

log = logging.getLogger(__name__)

PAD_TO = 8
"""Padded lengths are multiples of this, which suits tensor cores and keeps the shapes few."""


class Classification(Objective):
    """A sample is a row's ids and its target, and for a pair its token types. Each loss is that of `transformers`."""

    style = "labelled"

    label_kind: ClassVar[LabelKind]
    problem_type: ClassVar[str]
    """The objective's name in `transformers`."""
    outline_names: ClassVar[list[str]] = ["0", "1"]
    """Placeholder labels, for a model that is built without reading the rows."""
    outline_target: ClassVar[Any] = 0

    @abstractmethod
    def labels(self, targets: Sequence[Any], classes: int) -> Tensor:
        """A batch's labels, with one element for each term of the loss."""

    def open_corpus(self, data: Data, backbone: Backbone) -> LabelledCorpus:
        ordered = partial(_ordered, self.problem_type, backbone)
        return labelled_corpus(data, self.label_kind, backbone.run_dir, backbone.tokenizer_name, ordered)

    def collate(self, samples: list[Any], seeds: list[int], context: Context) -> Batch:
        corpus = cast(LabelledCorpus, context.corpus)
        rows = [sample[0] for sample in samples]
        targets = [sample[1] for sample in samples]
        types = [sample[2] for sample in samples] if self.feeds_types(context) else None
        batch = _inputs(rows, types, _pad_id(corpus) or 0, corpus.data.seq_len)
        return batch | {"labels": self.labels(targets, len(corpus.labels))}

    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        data = context.corpus.data
        rows = [np.zeros(data.seq_len, np.int64)] * samples
        has_types = data.pair_field is not None and context.backbone.token_types > 1
        batch = _inputs(rows, rows if has_types else None, 0, data.seq_len)
        classes = self.classes(context, read_data=False)
        return batch | {"labels": self.labels([self.outline_target] * samples, len(classes.names))}

    def classes(self, context: Context, read_data: bool) -> Classes:
        corpus = cast(LabelledCorpus, context.corpus)
        if read_data:
            return Classes(corpus.labels, self.problem_type, _pad_id(corpus))
        return Classes(corpus.labels_if_read() or self.outline_names, self.problem_type)

    def feeds_types(self, context: Context) -> bool:
        """Whether the rows are pairs with token types that the model tells apart."""
        template = cast(LabelledCorpus, context.corpus).template
        return template is not None and 1 < template.types <= context.backbone.token_types

    def workload(self, context: Context) -> Workload:
        length = context.corpus.data.seq_len
        return Workload(length, predicted=1 / length)


class SingleLabel(Classification):
    label_kind = SINGLE_LABEL
    problem_type = "single_label_classification"
    replayable = True

    def labels(self, targets: Sequence[Any], classes: int) -> Tensor:
        return torch.tensor([int(target) for target in targets])

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return summed_cross_entropy(outputs.logits(), batch["labels"])

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"accuracy": (outputs.logits().argmax(-1) == batch["labels"]).sum()}

    def predict(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"predictions": outputs.logits().argmax(-1), "labels": batch["labels"]}

    def score(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        return metrics.single_label(rows["predictions"], rows["labels"])


class MultiLabel(Classification):
    label_kind = MULTI_LABEL
    problem_type = "multi_label_classification"
    outline_target = np.zeros(1, np.int64)
    replayable = True

    def labels(self, targets: Sequence[Any], classes: int) -> Tensor:
        labels = np.zeros((len(targets), classes), np.float32)
        for row, indices in zip(labels, targets, strict=True):
            row[indices] = 1
        return torch.from_numpy(labels)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs.logits().float(), batch["labels"].float(), reduction="sum")

    def predict(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"predictions": outputs.logits() > 0, "labels": batch["labels"].bool()}

    def score(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        return metrics.multi_label(rows["predictions"], rows["labels"])


class Regression(Classification):
    label_kind = REGRESSION
    problem_type = "regression"
    outline_names: ClassVar[list[str]] = ["0"]
    replayable = True

    def labels(self, targets: Sequence[Any], classes: int) -> Tensor:
        return torch.tensor(targets, dtype=torch.float32)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return (outputs.logits().squeeze(-1).float() - batch["labels"]).square().sum()

    def predict(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"predictions": outputs.logits().squeeze(-1), "labels": batch["labels"]}

    def score(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        return metrics.regression(rows["predictions"], rows["labels"])


def _inputs(rows: Sequence[Ids], types: Sequence[Ids] | None, pad_id: int, seq_len: int) -> Batch:
    """Rows padded at their ends. A model that reads [CLS] need compute only the first token in its last block."""
    longest = max(map(len, rows))
    width = min(math.ceil(longest / PAD_TO) * PAD_TO, seq_len)
    batch = batches.padded(rows, width, pad_id)
    batch["predict_indices"] = batches.as_tensor(np.zeros((len(rows), 1), np.int64))
    if types is not None:
        batch["types"] = batches.padded(types, width, 0)["tokens"]
    return batch


def _pad_id(corpus: LabelledCorpus) -> int | None:
    """The id that pads rows. Many decoders have no pad token, so the end or unknown one may do."""
    tokenizer = corpus.tokenizer
    return next((id for id in (tokenizer.pad_id, tokenizer.eos_id, tokenizer.unk_id) if id is not None), None)


def _ordered(problem_type: str, backbone: Backbone, labels: list[str]) -> list[str]:
    """The labels in the order of the classifier that training starts from, so that its outputs keep their meaning."""
    known = RunAssets(backbone.init_run, {}).labels() if backbone.init_run else None
    if known and not Classes(sorted(labels), problem_type).fit(sorted(known)):
        log.warning(
            "checkpoint.init_from has a classifier for the labels %s, and the rows have %s.",
            ", ".join(known[:10]),
            ", ".join(labels[:10]),
        )
    if not known and backbone.source is not None:
        known = backbone.source.labels(labels)
    return known if known and sorted(known) == sorted(labels) else labels
