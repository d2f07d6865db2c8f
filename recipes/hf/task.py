"""Trains the `transformers` model that `model.pretrained` names, on the objective that it was made for."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch
from gacc.recipes.base import TextTask
from gacc.recipes.exchange import State
from gacc.recipes.hf.library import Library
from gacc.recipes.layers import hits, pick, summed_loss
from gacc.recipes.text.corpus import Style


class HfTask(TextTask):
    def __init__(self, model: Mapping[str, Any], data: Mapping[str, Any], run_dir: Path | None = None) -> None:
        super().__init__(model, data, run_dir)
        if self.source is None:
            raise InputError(
                "model.pretrained is not set. Name a hub model or a folder, as in "
                "model.pretrained=distilbert/distilgpt2."
            )
        self.library = Library(self.source, self.keys, self.data.seq_len)

    @cached_property
    def style(self) -> Style:
        return self.library.style()

    def vocab_size(self) -> int:
        return int(self.library.config().get_text_config().vocab_size)

    def title(self) -> str:
        kind = "classifier" if self.style == "labelled" else f"{self.style} LM"
        return f"{self.library.source.config['model_type']} {kind}, from transformers"

    def model_config(self) -> Any:
        return self.library.config()

    def blank_model(self) -> nn.Module:
        return self.library.blank(self.style, self.model_config())

    def model(self) -> nn.Module:
        model = self.library.load(self.style, self.model_config())
        self.library.source.keep_settings()
        return model

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        # A cache of keys and values would waste memory, and grow again when a block is recomputed.
        uncached = {"use_cache": False} if "use_cache" in inspect.signature(type(model).forward).parameters else {}
        return pick(model(input_ids=batch["tokens"], **uncached).logits, batch.get("positions"))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return summed_loss(self.logits(model, batch), batch["labels"])

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        name = "masked_accuracy" if self.style == "masked" else "accuracy"
        return {name: hits(self.logits(model, batch), batch["labels"])}

    def flops_per_token(self, model: nn.Module) -> float:
        """Every matrix outside the embeddings once, a token's share of stacked experts, and full attention."""
        config = self.library.config().get_text_config()
        weights = 0.0
        for module in model.modules():
            for parameter in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
                if parameter.dim() == 3 and (active := getattr(config, "num_experts_per_tok", None)):
                    weights += parameter.numel() * active / parameter.size(0)
                elif parameter.dim() > 1:
                    weights += parameter.numel()
        keys = (self.data.seq_len + 1) / 2 if self.style == "causal" else self.data.seq_len
        attending = getattr(config, "num_hidden_layers", 0) if hasattr(config, "num_attention_heads") else 0
        return 6 * weights + 12 * attending * getattr(config, "hidden_size", 0) * keys

    def export(self, state: State, folder: Path) -> None:
        config = self.model_config()
        self.library.save(self.style, config, state, folder)
        self.export_tokenizer(folder, getattr(config, "type_vocab_size", 0))
