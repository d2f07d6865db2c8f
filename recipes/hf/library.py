"""Every call into `transformers`, which is optional: fp32, safetensors only, and no remote code."""

import importlib
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from gacc.launcher.config import schema
from gacc.launcher.errors import InputError
from gacc.recipes.exchange import State
from gacc.recipes.pretrained import Pretrained
from gacc.recipes.shape import require_agreement, require_room
from gacc.recipes.text.corpus import Style

_CLASSES = {
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "labelled": "AutoModelForSequenceClassification",
}
_DROPOUT = re.compile(r"dropout|pdrop")
_DROPS_LAYERS = re.compile(r"layerdrop|drop_path")
_COUNTS_FROM_PADDING = re.compile(r"roberta|camembert|mpnet|longformer")


def _transformers() -> Any:
    try:
        library: Any = importlib.import_module("transformers")
    except ImportError:
        raise InputError("This model needs the transformers package: pip install transformers.") from None
    library.logging.disable_progress_bar()
    return library


class Library:
    def __init__(self, source: Pretrained, keys: schema.Model, seq_len: int) -> None:
        self.source = source
        self.keys = keys
        self.seq_len = seq_len

    def config(self) -> Any:
        """A new copy, checked against the run's keys and with its dropout."""
        library, kind = _transformers(), str(self.source.config.get("model_type"))
        if kind not in library.CONFIG_MAPPING:
            raise self.source.error(
                f"transformers {library.__version__} has no model type {kind!r}, and gacc runs no code from a "
                "model's own files. Upgrade transformers, or write a task for the model."
            )
        try:
            config = library.AutoConfig.from_pretrained(self.source.settings_folder, trust_remote_code=False)
        except Exception as error:  # Each model's class validates in its own way.
            raise self.source.error(f"transformers refuses its config.json: {error}") from None
        text = config.get_text_config()
        sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads")
        require_agreement(self.keys, *(getattr(text, size, None) for size in sizes))
        if (positions := getattr(text, "max_position_embeddings", None) or 0) > 0:
            require_room(self.seq_len, positions - (2 if _COUNTS_FROM_PADDING.search(kind) else 0), self.source.name)
        if self.keys.dropout is not None:
            _set_dropout(config, self.keys.dropout)
        config.dtype = torch.float32
        return config

    def style(self) -> Style:
        library, config = _transformers(), self.config()
        masked = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING
        causal = type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
        if getattr(config, "is_encoder_decoder", False) or not (masked or causal):
            raise self.source.error(
                f"a {config.model_type} model is neither a masked nor a causal language model. Write a task for it."
            )
        return "causal" if causal and (not masked or getattr(config, "is_decoder", False)) else "masked"

    def blank(self, style: Style, config: Any) -> nn.Module:
        try:
            model = _auto(style).from_config(config, dtype=torch.float32, trust_remote_code=False)
        except ValueError as error:
            raise self._refused(error) from None
        return self._for_training(model)

    def load(self, style: Style, config: Any) -> nn.Module:
        if (folder := self.source.weights_folder()) is None:
            return self.blank(style, config)
        try:
            model = _auto(style).from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=style == "labelled",  # A head for other labels.
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise self._refused(error) from None
        return self._for_training(model)

    def save(self, style: Style, config: Any, state: State, folder: Path) -> None:
        with torch.device("meta"):
            model: Any = self.blank(style, config)
        parameters = model.named_parameters(remove_duplicate=False)
        first: dict[int, str] = {}
        tied = {name: state[first.setdefault(id(parameter), name)] for name, parameter in parameters}
        model.load_state_dict({**state, **tied}, assign=True)
        model.save_pretrained(folder)
        if style == "causal" and (settings := self.source.settings_folder / "generation_config.json").is_file():
            shutil.copyfile(settings, folder / settings.name)

    def _for_training(self, model: nn.Module) -> nn.Module:
        if self.keys.dropout == 0:  # Some models have a rate that no key of their config sets.
            for module in model.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.0
        return model.train()

    def _refused(self, error: Exception) -> InputError:
        reason = str(error).partition("\n")[0]
        return self.source.error(f"transformers cannot load it: {reason}")


def _auto(style: Style) -> Any:
    return getattr(_transformers(), _CLASSES[style])


def _set_dropout(config: Any, rate: float) -> None:
    for key, value in list(vars(config).items()):
        if hasattr(value, "model_type"):
            _set_dropout(value, rate)
        elif type(value) in (int, float) and (_DROPOUT.search(key) or (rate == 0 and _DROPS_LAYERS.search(key))):
            setattr(config, key, float(rate))
