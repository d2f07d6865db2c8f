"""Every call into `transformers`, which is optional: fp32, safetensors only, and no remote code."""

import contextlib
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.recipes.common.conversion import State
from gacc.recipes.common.shape import require_agreement, require_room
from gacc.recipes.hf import loading
from gacc.recipes.pretrained.hub import first_line
from gacc.recipes.pretrained.source import Pretrained
from gacc.recipes.settings import Model
from gacc.recipes.text.corpus import Style

_CLASSES = {
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "labelled": "AutoModelForSequenceClassification",
}
_DROPOUT = re.compile(r"dropout|pdrop")
_DROPS_LAYERS = re.compile(r"layerdrop|drop_path")
_POSITIONS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def _transformers() -> Any:
    try:
        library: Any = importlib.import_module("transformers")
    except ImportError:
        raise InputError("This model needs the transformers package: pip install transformers.") from None
    library.logging.disable_progress_bar()
    return library


class Library:
    def __init__(self, source: Pretrained, keys: Model, seq_len: int) -> None:
        self.source = source
        self.keys = keys
        self.seq_len = seq_len

    def config(self) -> Any:
        """A new copy of the model's `transformers` config, checked against the run's keys and with its dropout."""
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
        sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
        require_agreement(self.keys, *(getattr(text, size, None) for size in sizes))
        for key in _POSITIONS:
            if isinstance(positions := getattr(text, key, None), int) and positions > 0:
                require_room(self.seq_len, positions, self.source.name)
                break
        if self.keys.dropout is not None:
            try:
                _set_dropout(config, self.keys.dropout)
            except Exception as error:  # Some rates are typed as whole numbers.
                raise self.source.error(
                    f"its config refuses model.dropout={self.keys.dropout} ({first_line(error)}). Use 0 or null."
                ) from None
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

    def is_encoder(self, config: Any) -> bool:
        return type(config) in _transformers().MODEL_FOR_MASKED_LM_MAPPING

    def blank(self, style: Style, config: Any) -> nn.Module:
        with self._explained():
            model = _auto(style).from_config(config, dtype=torch.float32, trust_remote_code=False)
        return self._for_training(model)

    def load(self, style: Style, config: Any, vocab_size: int) -> nn.Module:
        folder = self.source.weights_folder()
        with self._explained():
            model = (
                loading.load(_auto(style), config, self.source, folder, style) if folder else self.blank(style, config)
            )
            if vocab_size > config.get_text_config().vocab_size:
                loading.grow_vocabulary(model, vocab_size)
        loading.warn_of_lost_towers(model, self.source)
        return self._for_training(model)

    def save(self, style: Style, config: Any, state: State, folder: Path) -> None:
        state = dict(state)
        with torch.device("meta"):
            model: Any = self.blank(style, config)
        first: dict[int, str] = {}
        ties = {name: first.setdefault(id(p), name) for name, p in model.named_parameters(remove_duplicate=False)}
        tied = {name: state[other] for name, other in ties.items() if torch.equal(state[name], state[other])}
        if len(tied) < len(ties):  # `transformers` ties nothing whose two stored copies differ.
            model.config.tie_word_embeddings = False
        model.load_state_dict({**state, **tied}, assign=True)
        loading.warn_of_lost_towers(model, self.source)
        model.generation_config = _transformers().GenerationConfig()  # It refuses to save some that it loads.
        model.save_pretrained(folder)

    def refused(self, problem: str) -> InputError:
        return self.source.error(f"this {self.source.config.get('model_type')} model {problem}. Write a task for it.")

    def failed(self, error: Exception) -> InputError:
        return self.refused(f"fails on rows of token ids alone ({type(error).__name__}: {first_line(error)})")

    def _for_training(self, model: nn.Module) -> nn.Module:
        for name, module in model.named_modules():
            if isinstance(module, nn.Dropout) and self.keys.dropout == 0:  # Some rates have no key in the config.
                module.p = 0.0
            if name.endswith("embeddings.position_embeddings") and isinstance(
                table := getattr(module, "weight", None), Tensor
            ):
                padding = getattr(module, "padding_idx", None)  # RoBERTa and its kin count from there.
                require_room(self.seq_len, len(table) - (0 if padding is None else padding + 1), self.source.name)
        return model.train()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each model's class fails in its own way.
            kind = self.source.config.get("model_type")
            raise self.source.error(f"transformers cannot load this {kind} model: {first_line(error)}.") from None


def _auto(style: Style) -> Any:
    return getattr(_transformers(), _CLASSES[style])


def _set_dropout(config: Any, rate: float) -> None:
    for key, value in list(vars(config).items()):
        if hasattr(value, "model_type"):
            _set_dropout(value, rate)
        elif type(value) in (int, float) and (_DROPOUT.search(key) or (rate == 0 and _DROPS_LAYERS.search(key))):
            setattr(config, key, float(rate) if rate else type(value)(0))
