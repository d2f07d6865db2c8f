"""The labelled-rows task: on gacc's own BERT where that fits, else on a `transformers` model."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import blocks, dropout
from gacc.launcher.task import Batch, is_shipped
from gacc.recipes.backbones import stack
from gacc.recipes.backbones.bert.model import Bert
from gacc.recipes.backbones.hf import trials
from gacc.recipes.backbones.shape import Shape
from gacc.recipes.backbones.stack import Costs, LastStage, Stack
from gacc.recipes.bert import BertTask
from gacc.recipes.classifier_base import Classifier
from gacc.recipes.data.corpus import Style
from gacc.recipes.hf import HfTask
from gacc.recipes.objectives import classify as objectives
from gacc.recipes.objectives.classify import OUTLINE_LABELS as OUTLINE_LABELS

_COMPARE_TYPES = ("funnel", "xlnet")
"""Models that ask only whether two tokens have the same type, and take a third for [CLS]."""


def classifier(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    *,
    init_run: Path | None = None,
    objective: str = objectives.DEFAULT.name,
) -> Classifier:
    native = BertClassifier(model, data, run_dir, init_run=init_run, objective=objective)
    config = native.source.config if native.source else {}
    if config.get("model_type", "bert") == "bert" and not native.format.lacks(config):
        return native
    return HfClassifier(model, data, run_dir, init_run=init_run, objective=objective)


class ClassifierStage(LastStage):
    def __init__(self, objective: objectives.Objective, model: Stack, start: int, stop: int) -> None:
        super().__init__(model, start, stop)
        self.objective = objective

    def metrics(self, hidden: Tensor | None, batch: Batch) -> dict[str, Tensor]:
        return self.objective.sums(partial(self.logits, hidden, batch), batch["labels"])

    def predict(self, hidden: Tensor | None, batch: Batch) -> dict[str, Tensor]:
        return self.objective.predict(self.logits(hidden, batch), batch["labels"])


class BertClassifier(Classifier, BertTask):
    name = "BERT classifier"

    def build(self, shape: Shape) -> Bert:
        return Bert(shape, len(self.outline_labels()), self.objective.loss)

    def model(self) -> Bert:
        make = partial(Bert, classes=len(self.corpus.labels), loss=self.objective.loss)
        return self.started(make, new=() if self.keeps_head() else ("head.classifier",))

    def token_types(self) -> int:
        return self.shape(estimate=True).types

    def collate(self, samples: list[Any], seeds: list[int]) -> Batch:
        """Also names the real tokens, unless a subclass may change the batch or give it to a model of its own."""
        batch = super().collate(samples, seeds)
        if not (self.data.packing and is_shipped(self)) or batch["mask"].all():
            return batch
        return batch | {"real": batch["mask"].flatten().nonzero()[:, 0]}

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        given = {name: batch[name] for name in ("positions", "mask", "types", "real") if name in batch}
        logits: Tensor = model(batch["tokens"], **given)
        return logits

    def stages(self, model: Stack, count: int) -> list[nn.Module]:
        return stack.split(model, count, self.costs(model.shape), partial(ClassifierStage, self.objective))

    def untrained(self, model: Any) -> list[str]:
        return super().untrained(model) + [name for name, _ in model.head.named_parameters("head")]

    def costs(self, shape: Shape) -> Costs:
        length = self.data.seq_len
        return Costs(shape.block_flops(length), shape.block_flops(length, 1 / length), 6 * shape.hidden**2 / length)

    def export_settings(self) -> dict[str, Any]:
        settings = {"architectures": ["BertForSequenceClassification"], **self.objective.settings(self.corpus.labels)}
        return super().export_settings() | settings


class HfClassifier(Classifier, HfTask):
    style: Style = "labelled"
    _reads_padding = False
    initialise = None  # type: ignore[assignment]  # The launcher, and its plan, then take the model as built whole.

    def blank_model(self) -> nn.Module:
        config = self._labelled(self.library.config(), self.outline_labels())
        config.get_text_config().pad_token_id = getattr(config.get_text_config(), "pad_token_id", None) or 0
        return self._text_only(self.library.blank(self.style, config))

    def model(self) -> nn.Module:
        self.keeps_head()  # For its warning: `transformers` keeps any head of the right size.
        return super().model()

    def _make(self, vocab_size: int) -> nn.Module:
        return self._make_whole(vocab_size, "a trial with its weights decides how rows are padded")

    def model_config(self) -> Any:
        return self._labelled(self.library.config(), self.corpus.labels)

    def token_types(self) -> int:
        """Counts only types that the model has weights for. GPT-2 takes the argument, but reads it as tokens."""
        if not self.library.classifier_takes(config := self.library.config(), "token_type_ids"):
            return 0
        return 3 if config.model_type in _COMPARE_TYPES else getattr(config, "type_vocab_size", None) or 0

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
        inputs = {"input_ids": batch["tokens"], "attention_mask": batch["mask"].long()}
        inputs |= {"token_type_ids": batch["types"]} if "types" in batch else {}
        if not self._reads_padding:
            return cast(Tensor, self.run(model, **inputs).logits)
        parts = []
        for row, length in enumerate(batch["mask"].sum(1).tolist()):
            with dropout.alone(row):
                parts.append(self.run(model, **{name: rows[[row], :length] for name, rows in inputs.items()}).logits)
        return torch.cat(parts)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.objective.loss(self.logits(model, batch), batch["labels"])

    def _labelled(self, config: Any, names: list[str]) -> Any:
        config.update(self.objective.settings(names))
        return config
