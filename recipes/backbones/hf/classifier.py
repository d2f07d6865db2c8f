"""The backbone of a sequence classifier from `transformers`."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.engine.interface import is_sharded
from gacc.launcher.errors import InputError
from gacc.launcher.model import dropout
from gacc.launcher.task import Batch
from gacc.ops import direct
from gacc.recipes.backbones.hf import routers, trials
from gacc.recipes.backbones.hf.base import TransformersBackbone
from gacc.recipes.backbones.outputs import WholeLogits
from gacc.recipes.backbones.spec import Classes, ModelSpec

_COMPARE_TYPES = ("funnel", "xlnet")
"""Models that ask only whether two tokens have the same type, and take a third for [CLS]."""
_NO_DECODERS = ("xlnet",)
"""Models that `transformers` lists as causal, but whose classifiers read padding."""
_NO_BALANCING = "none, since transformers has none for a classifier"


class HfClassifierBackbone(TransformersBackbone):
    styles = ("labelled",)

    _reads_padding = False
    """Whether the trial forward found that padding moves the logits. Each row then runs alone."""

    @cached_property
    def token_types(self) -> int:
        """Counts only types that the model has weights for. GPT-2 takes the argument, but reads it as tokens."""
        config = self.library().config()
        if not self.library().classifier_takes(config, "token_type_ids"):
            return 0
        if config.model_type in _COMPARE_TYPES:
            return 3
        return getattr(config, "type_vocab_size", None) or 0

    @property
    def builds_on_meta(self) -> bool:
        return self._why_not_deferred is None

    @cached_property
    def _why_not_deferred(self) -> str | None:
        """None for a pretrained decoder. Rows are padded on the right, where causal attention does not look."""
        library = self.library()
        config = library.stored_config()
        if not library.is_decoder_only(config) or config.model_type in _NO_DECODERS:
            return "a trial with its weights decides how rows are padded"
        if self.keys.init == "random":  # Stored LoRA runs rest on those draws, and a meta build would make others.
            return "transformers draws its random weights"
        return None

    def model_config(self, spec: ModelSpec) -> Any:
        config = super().model_config(spec)
        config.update(_classes(spec).settings())
        return config

    def adapt_config(self, spec: ModelSpec, config: Any) -> None:
        """Sets the pad id, by which a decoder finds a row's last token and an encoder may count positions."""
        super().adapt_config(spec, config)
        pad_id = _classes(spec).pad_id
        for each in config, config.get_text_config():
            if getattr(each, "pad_token_id", None) is not None and self.library().is_encoder(config):
                continue
            if pad_id is None:
                raise InputError(
                    "The tokenizer has no pad, end or unknown token to pad rows with. Give it a pad_token."
                )
            each.pad_token_id = pad_id

    def make(self, spec: ModelSpec) -> nn.Module:
        routers.require_effect(self.source.overrides, None, _NO_BALANCING)
        _classes(spec).are_stored_in(self.source)  # For its warning: `transformers` keeps any head of the right size.
        if self._why_not_deferred is None:
            return self.defer(spec)
        return self.load_whole(spec, self._why_not_deferred)

    def blank(self, spec: ModelSpec) -> nn.Module:
        config = self.blank_config(spec)
        text_config = config.get_text_config()
        text_config.pad_token_id = getattr(text_config, "pad_token_id", None) or 0
        return self.without_towers(spec, self.library(spec.seq_len).blank(spec.style, config))

    def examine(self, spec: ModelSpec, model: nn.Module, rows: Tensor) -> None:
        assert spec.tokenizer is not None
        _, closing_ids = spec.tokenizer.frame
        if closing_ids:  # BART and T5 read the end token, and want one in each row.
            rows[:, trials.unpadded(rows) - 1] = closing_ids[-1]
        pad_id = _classes(spec).pad_id or 0
        dtype = direct.compute_dtype(rows.float())
        self._reads_padding = trials.reads_padding(partial(self._logits_together, model), rows, pad_id, dtype)
        if self._reads_padding and any(map(is_sharded, model.parameters())):
            raise self.source.error(
                "padding changes this model's logits, so each row must run alone, and sharding.stage=3 needs every "
                "rank to run the model equally often. Use sharding.stage=2."
            )
        with trials.statistics_restored(model):  # Reformer takes rows of any length only in eval mode.
            self.outputs(model.train(), {"tokens": rows, "mask": torch.ones_like(rows, dtype=torch.bool)})

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The blocks to shard: none if rows run alone, since ranks would call each a different number of times."""
        return [] if self._reads_padding else super().blocks(model)

    def new_parameters(self, model: Any) -> list[str]:
        """The head, and the pooler, which the files of a masked LM lack."""
        body = {id(p) for name, p in model.base_model.named_parameters() if not name.startswith("pooler.")}
        return [name for name, p in model.named_parameters() if id(p) not in body]

    def outputs(self, model: nn.Module, batch: Batch) -> WholeLogits:
        if self._reads_padding:
            return WholeLogits(self._logits_one_by_one(model, batch))
        return WholeLogits(self._logits_together(model, batch))

    def _logits_together(self, model: nn.Module, batch: Batch) -> Tensor:
        logits: Tensor = self.call(model, **_inputs(batch)).logits
        return logits

    def _logits_one_by_one(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = _inputs(batch)
        logits = []
        for row, length in enumerate(batch["mask"].sum(1).tolist()):
            unpadded = {name: rows[[row], :length] for name, rows in inputs.items()}
            with dropout.alone(row):
                logits.append(self.call(model, **unpadded).logits)
        return torch.cat(logits)

    def title(self, spec: ModelSpec) -> str:
        return f"{self.source.config['model_type']} classifier, from transformers"

    def describe(self, spec: ModelSpec) -> dict[str, str]:
        lines = super().describe(spec)
        if self._reads_padding:
            lines["padding"] = "this model cannot ignore it, so each row runs alone, which is slow"
        if routers.declared_weight(self.text_config) is not None:
            lines["balancing loss"] = _NO_BALANCING
        return lines


def _classes(spec: ModelSpec) -> Classes:
    assert spec.classes is not None
    return spec.classes


def _inputs(batch: Batch) -> dict[str, Tensor]:
    inputs = {"input_ids": batch["tokens"], "attention_mask": batch["mask"].long()}
    if "types" in batch:
        inputs["token_type_ids"] = batch["types"]
    return inputs
