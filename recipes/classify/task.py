"""The labelled-rows task: on gacc's own BERT where that fits, else on a `transformers` encoder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.recipes.base import TextTask
from gacc.recipes.bert.model import Bert
from gacc.recipes.bert.task import BertTask
from gacc.recipes.hf.task import HfTask
from gacc.recipes.pretrained import Pretrained
from gacc.recipes.shape import Shape
from gacc.recipes.stack import Costs
from gacc.recipes.text.corpus import Style

log = logging.getLogger(__name__)

OUTLINE_LABELS = ["0", "1"]
"""For a model that is built without reading the rows."""


def classifier(model: Mapping[str, Any], data: Mapping[str, Any], run_dir: Path | None = None) -> TextTask:
    own = BertClassifier(model, data, run_dir)
    if own.source is None or own.source.config.get("model_type", "bert") == "bert":
        return own
    return HfClassifier(model, data, run_dir)


class BertClassifier(BertTask):
    name = "BERT classifier"
    style: Style = "labelled"

    def build(self, shape: Shape) -> Bert:
        return Bert(shape, len(OUTLINE_LABELS))

    def model(self) -> Bert:
        names = self.corpus.labels
        model = Bert(self.shape(), len(names))
        if self.source:
            same = _has_these_labels(self.source, names)
            self.format.load(model, self.source, new=() if same else ("head.classifier",))
            self.source.keep_settings()
        return model

    def costs(self, shape: Shape) -> Costs:
        length = self.data.seq_len
        return Costs(shape.block_flops(length), shape.block_flops(length, 1 / length), 6 * shape.hidden**2 / length)

    def export_settings(self) -> dict[str, Any]:
        own = {"architectures": ["BertForSequenceClassification"], **_label_settings(self.corpus.labels)}
        return super().export_settings() | own


class HfClassifier(HfTask):
    style: Style = "labelled"

    def blank_model(self) -> nn.Module:
        return self.library.blank(self.style, self._config(OUTLINE_LABELS))

    def model(self) -> nn.Module:
        _has_these_labels(self.library.source, self.corpus.labels)
        return super().model()

    def model_config(self) -> Any:
        return self._config(self.corpus.labels)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        logits: Tensor = model(input_ids=batch["tokens"], attention_mask=batch["mask"]).logits
        return logits

    def _config(self, names: list[str]) -> Any:
        config = self.library.config()
        config.update(_label_settings(names))
        if config.pad_token_id is None:
            config.pad_token_id = self.corpus.tokenizer.pad_id
        return config


def _has_these_labels(source: Pretrained, names: list[str]) -> bool:
    """Warns of a classifier for other labels."""
    if (known := source.labels()) and known != names:
        log.warning(
            "model.pretrained=%s has a classifier for the labels %s, and the rows have %s. "
            "Its scores mean nothing until it is trained on these.",
            source.name,
            ", ".join(known[:10]),
            ", ".join(names[:10]),
        )
    return known == names


def _label_settings(names: list[str]) -> dict[str, Any]:
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": "single_label_classification",
    }
