"""The labelled-rows task: on gacc's own BERT where that fits, else on a `transformers` encoder."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import blocks
from gacc.launcher.task import Batch
from gacc.recipes.bert.model import Bert
from gacc.recipes.bert.task import BertTask
from gacc.recipes.common.layers import summed_loss
from gacc.recipes.common.shape import Shape
from gacc.recipes.common.stack import Costs
from gacc.recipes.common.text_task import TextTask
from gacc.recipes.hf import trials
from gacc.recipes.hf.task import HfTask
from gacc.recipes.pretrained.source import Pretrained
from gacc.recipes.text.corpus import Style

log = logging.getLogger(__name__)

OUTLINE_LABELS = ["0", "1"]
"""Placeholder labels, for a model that is built without reading the rows."""


def classifier(
    model: Mapping[str, Any], data: Mapping[str, Any], run_dir: Path | None = None, *, init_run: Path | None = None
) -> TextTask:
    native = BertClassifier(model, data, run_dir, init_run=init_run)
    config = native.source.config if native.source else {}
    if config.get("model_type", "bert") == "bert" and not native.format.lacks(config):
        return native
    return HfClassifier(model, data, run_dir, init_run=init_run)


class BertClassifier(BertTask):
    name = "BERT classifier"
    style: Style = "labelled"

    def build(self, shape: Shape) -> Bert:
        return Bert(shape, len(OUTLINE_LABELS))

    def model(self) -> Bert:
        names = self.corpus.labels
        same = self.source is None or _has_these_labels(self.source, names)
        return self.started(lambda shape: Bert(shape, len(names)), new=() if same else ("head.classifier",))

    def untrained(self, model: Any) -> list[str]:
        return super().untrained(model) + [name for name, _ in model.head.named_parameters("head")]

    def costs(self, shape: Shape) -> Costs:
        length = self.data.seq_len
        return Costs(shape.block_flops(length), shape.block_flops(length, 1 / length), 6 * shape.hidden**2 / length)

    def export_settings(self) -> dict[str, Any]:
        settings = {"architectures": ["BertForSequenceClassification"], **_label_settings(self.corpus.labels)}
        return super().export_settings() | settings


class HfClassifier(HfTask):
    style: Style = "labelled"
    _reads_padding = False
    initialise = None  # type: ignore[assignment]  # The launcher, and its plan, then take the model as built whole.

    def blank_model(self) -> nn.Module:
        config = self._labelled(self.library.config(), OUTLINE_LABELS)
        config.get_text_config().pad_token_id = getattr(config.get_text_config(), "pad_token_id", None) or 0
        return self.library.blank(self.style, config)

    def model(self) -> nn.Module:
        _has_these_labels(self.library.source, self.corpus.labels)
        return super().model()

    def _make(self, vocab_size: int) -> nn.Module:
        return self._make_whole(vocab_size, "a trial with its weights decides how rows are padded")

    def model_config(self) -> Any:
        return self._labelled(self.library.config(), self.corpus.labels)

    def adapt(self, config: Any) -> None:
        """Sets the pad id, by which a decoder finds a row's last token and an encoder may count positions."""
        super().adapt(config)
        for each in config, config.get_text_config():
            if getattr(each, "pad_token_id", None) is None or not self.library.is_encoder(config):
                if self.pad_id is None:
                    raise InputError(
                        "The tokenizer has no pad, end or unknown token to pad rows with. Give it a pad_token."
                    )
                each.pad_token_id = self.pad_id

    def examine(self, model: nn.Module, rows: Tensor) -> None:
        if frame := self.corpus.tokenizer.frame[1]:  # BART and T5 read the end token, and want one in each row.
            rows[:, trials.unpadded(rows) - 1] = frame[-1]
        self._reads_padding = False
        self._reads_padding = trials.reads_padding(partial(self.logits, model), rows, self.pad_id or 0)
        with trials.statistics_restored(model):  # Reformer takes rows of any length only in eval mode.
            self.logits(model.train(), {"tokens": rows, "mask": torch.ones_like(rows, dtype=torch.bool)})

    def untrained(self, model: Any) -> list[str]:
        """The head, and the pooler, which the files of a masked LM lack."""
        body = {id(p) for name, p in model.base_model.named_parameters() if not name.startswith("pooler.")}
        return super().untrained(model) + [name for name, p in model.named_parameters() if id(p) not in body]

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The blocks to shard: none if rows run alone, since ranks would call each a different number of times."""
        return [] if self._reads_padding else blocks.listed(model)

    def describe(self) -> dict[str, str]:
        padding = "this model cannot ignore it, so each row runs alone, which is slow"
        return super().describe() | ({"padding": padding} if self._reads_padding else {})

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        tokens, mask = batch["tokens"], batch["mask"]
        parts = [(tokens, mask)]
        if self._reads_padding:
            parts = [(tokens[[row], :length], mask[[row], :length]) for row, length in enumerate(mask.sum(1).tolist())]
        return torch.cat([self.run(model, input_ids=ids, attention_mask=real.long()).logits for ids, real in parts])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return summed_loss(self.logits(model, batch), batch["labels"])

    def _labelled(self, config: Any, names: list[str]) -> Any:
        config.update(_label_settings(names))
        return config


def _has_these_labels(source: Pretrained, names: list[str]) -> bool:
    """Whether the pretrained model has a classifier for exactly these labels. Warns if it has one for others."""
    if (known := source.labels(names)) and known != names:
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
