"""What the classifiers on gacc's own BERT and on `transformers` share."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.recipes.data.corpora import labelled_corpus
from gacc.recipes.data.corpus import Style
from gacc.recipes.data.labelled.corpus import LabelledCorpus
from gacc.recipes.data.run_assets import RunAssets
from gacc.recipes.export.files import Export
from gacc.recipes.objectives import batches
from gacc.recipes.objectives import classify as objectives
from gacc.recipes.task import TextTask

log = logging.getLogger(__name__)


class Classifier(TextTask):
    """The base class of tasks that predict the labels of rows."""

    style: Style = "labelled"

    def __init_subclass__(cls) -> None:
        """Turns the scores off in a subclass with its own loss and metrics, whose labels may mean something else."""
        if {"loss", "metrics"} <= vars(cls).keys() and "predict" not in vars(cls):
            cls.predict = None  # type: ignore[assignment, method-assign]

    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        *,
        init_run: Path | None = None,
        objective: str = objectives.DEFAULT.name,
    ) -> None:
        self.objective = objectives.named(objective)
        super().__init__(model, data, run_dir, init_run=init_run)

    @abstractmethod
    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """The model's outputs, [rows, labels]."""

    @abstractmethod
    def token_types(self) -> int:
        """How many token types the model tells apart."""

    @cached_property
    def corpus(self) -> LabelledCorpus:
        return labelled_corpus(self.data, self.objective.label_kind, self.run_dir, self.keys.pretrained, self._ordered)

    def _ordered(self, labels: list[str]) -> list[str]:
        """The labels in the order of the classifier that training starts from, so its outputs keep their meaning."""
        inherited = RunAssets(self.init_run, {}).labels() if self.init_run else None
        known = inherited or (self.source.labels(labels) if self.source else [])
        if inherited and not self.objective.fits(sorted(inherited), sorted(labels)):
            log.warning(
                "checkpoint.init_from has a classifier for the labels %s, and the rows have %s.",
                ", ".join(inherited[:10]),
                ", ".join(labels[:10]),
            )
        return known if sorted(known) == sorted(labels) else labels

    def keeps_head(self) -> bool:
        """Whether `model.pretrained` has a classifier for these labels. Warns if it has one for others."""
        names = self.corpus.labels
        if self.source is None or not (known := self.source.labels(names)):
            return False
        if not (fits := self.objective.fits(known, names)):
            log.warning(
                "model.pretrained=%s has a classifier for the labels %s, and the rows have %s. "
                "Its scores mean nothing until it is trained on these.",
                self.source.name,
                ", ".join(known[:10]),
                ", ".join(names[:10]),
            )
        return fits

    @cached_property
    def pad_id(self) -> int | None:
        """The id that pads rows. Many decoders have no pad token, so the end or unknown one may do."""
        tokenizer = self.corpus.tokenizer
        return next((id for id in (tokenizer.pad_id, tokenizer.eos_id, tokenizer.unk_id) if id is not None), None)

    @cached_property
    def feeds_types(self) -> bool:
        """Whether the rows are pairs with token types that the model tells apart."""
        return self.corpus.template is not None and 1 < self.corpus.template.types <= self.token_types()

    def collate(self, samples: list[Any], seeds: list[int]) -> Batch:
        rows, targets, *types = zip(*samples, strict=True)
        batch = batches.labelled(rows, types[0] if self.feeds_types else None, self.pad_id or 0, self.data.seq_len)
        return batch | {"labels": self.objective.collate(targets, len(self.corpus.labels))}

    def outline_labels(self) -> list[str]:
        """The labels of a model that is built without reading the rows: placeholders, unless they are read already."""
        return self.corpus.labels_if_read() or self.objective.outline_labels

    def outline(self, samples: int) -> tuple[nn.Module, Batch]:
        objective, rows = self.objective, [np.zeros(self.data.seq_len, np.int64)] * samples
        types = rows if self.data.pair_field is not None and self.token_types() > 1 else None
        labels = objective.collate([objective.outline_target] * samples, len(self.outline_labels()))
        return self.blank_model(), batches.labelled(rows, types, 0, self.data.seq_len) | {"labels": labels}

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self.objective.sums(partial(self.logits, model, batch), batch["labels"])

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self.objective.predict(self.logits(model, batch), batch["labels"])

    def score(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        return self.objective.score(outputs["predictions"], outputs["labels"])

    def _export(self) -> Export:
        return Export(self.corpus, self.source, self.pad_id, self.feeds_types)
