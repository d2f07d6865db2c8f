"""Builds a run's config and model with `transformers`, an optional package: in fp32, and with no remote code."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.launcher.model import meta
from gacc.launcher.model.first_weights import Start
from gacc.recipes.backbones.hf import deferred, loading
from gacc.recipes.backbones.hf.traced import Untraceable
from gacc.recipes.backbones.shape import require_agreement, require_room
from gacc.recipes.data.corpus import Style
from gacc.recipes.hub.headers import read_headers
from gacc.recipes.hub.library_config import transformers
from gacc.recipes.hub.overrides import named_in
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor
from gacc.recipes.settings import Model

_CLASSES = {
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "labelled": "AutoModelForSequenceClassification",
}
_DROPOUT = re.compile(r"dropout|pdrop")
_DROPS_LAYERS = re.compile(r"layerdrop|drop_path")
_POSITIONS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")


class Library:
    def __init__(self, source: Pretrained, keys: Model, seq_len: int) -> None:
        self.source = source
        self.keys = keys
        self.seq_len = seq_len

    def stored_config(self) -> Any:
        """A new copy of the model's `transformers` config, as its files and `model.config` have it."""
        return loading.stored_config(self.source)

    def config(self) -> Any:
        """A new copy of the model's `transformers` config, checked against the run's keys and with its dropout."""
        config = self.stored_config()
        text = config.get_text_config()
        require_agreement(self.keys, *(getattr(text, size, None) for size in _SIZES))
        positions = _declared_positions(text)
        if positions is not None:
            require_room(self.seq_len, positions, self.source.name)
        if self.keys.dropout is not None:
            try:
                _set_dropout(config, self.keys.dropout)
            except Exception as error:  # Some rates are typed as whole numbers.
                raise self.source.error(
                    f"its config refuses model.dropout={self.keys.dropout} ({first_line(error)}). Use 0 or null."
                ) from None
        config.dtype = torch.float32
        for each in config, text:  # gacc gives `transformers` floats.
            vars(each).pop("quantization_config", None)
        return config

    def fitted_length(self, seq_len: int) -> int:
        """`seq_len`, or the model's positions if those are fewer."""
        config = self.config()
        text = config.get_text_config()
        positions = _declared_positions(text)
        if positions is None:
            return seq_len
        # RoBERTa and its kin start counting positions after the padding id. Only the built model shows that.
        pad_id = getattr(text, "pad_token_id", None) or 1
        if self.is_encoder(config) and seq_len > positions - (pad_id + 1):
            return min(seq_len, positions, *_table_positions(self.skeleton("masked", config)))
        return min(seq_len, positions)

    def style(self) -> Style:
        """Whether the model is a causal or a masked language model."""
        library = transformers()
        config = self.config()
        masked = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING
        causal = type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
        if getattr(config, "is_encoder_decoder", False) or not (masked or causal):
            raise self.source.error(
                f"a {config.model_type} model is neither a masked nor a causal language model. Write a task for it."
            )
        if causal and masked:  # Such as BERT, which a key turns into a decoder.
            causal = getattr(config, "is_decoder", False)
        return "causal" if causal else "masked"

    def whole_class(self) -> Any:
        """The class that `config.json` names, if it is built from the whole config, towers included. Else None."""
        config_class = type(self.stored_config())
        for name in self.source.config.get("architectures") or ():
            model_class: Any = getattr(transformers(), str(name), None)
            if getattr(model_class, "config_class", None) is config_class:
                return model_class
        return None

    def is_encoder(self, config: Any) -> bool:
        return type(config) in transformers().MODEL_FOR_MASKED_LM_MAPPING

    def is_decoder_only(self, config: Any) -> bool:
        is_causal = type(config) in transformers().MODEL_FOR_CAUSAL_LM_MAPPING
        return is_causal and not self.is_encoder(config) and not getattr(config, "is_encoder_decoder", False)

    def classifier_takes(self, config: Any, argument: str) -> bool:
        """Whether the forward of this type's classifier names an argument."""
        model_class = transformers().MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
        return model_class is not None and argument in inspect.signature(model_class.forward).parameters

    def blank(self, style: Style, config: Any) -> nn.Module:
        """The model with random weights."""
        if style == "labelled" and not self.is_encoder(config):
            self._refuse_pad_override()
        with self._explained():
            model = _auto(style).from_config(config, dtype=torch.float32, trust_remote_code=False)
        return self._for_training(model)

    def _refuse_pad_override(self) -> None:
        for override in self.source.overrides:
            if override.path[-1] == "pad_token_id":
                raise override.error("a decoder's classifier takes the tokenizer's pad token. Leave it out.")

    def skeleton(self, style: Style, config: Any, vocab_size: int = 0) -> nn.Module:
        """The model with no values at all, not even in its buffers."""
        with self._explained(), torch.device("meta"):
            return self._completed(self.blank(style, copy.deepcopy(config)), vocab_size)

    def load(self, style: Style, config: Any, vocab_size: int) -> nn.Module:
        """The model with all its first weights in memory."""
        stored = self._stored()
        with self._explained(), meta.deferring(False):
            if stored is None:
                model = self.blank(style, config)
            elif self.source.quantisation is None:
                model = loading.load(_auto(style), config, self.source, stored, style)
            else:
                model = loading.load_dequantised(self.skeleton(style, config), self.source, stored, style)
            return self._completed(model, vocab_size)

    def defer(self, style: Style, config: Any, vocab_size: int) -> tuple[nn.Module, dict[str, Start]]:
        """The model with meta parameters, and their first values. Raises `Untraceable` if it must be built whole."""
        stored = self._stored()
        skeleton = self.skeleton(style, config)
        try:
            with meta.deferring(False):
                if stored is None:
                    with deferred.without_matrices():
                        model = self.blank(style, config)
                else:
                    model = deferred.trace(skeleton, self.source, stored, style)
                taken = deferred.take_parameters(model)
                model = self._completed(model, vocab_size)
                return model, deferred.starts(model, taken, skeleton, is_loaded=stored is not None)
        except Exception as error:  # Each model's class fails in its own way.
            if stored is not None and isinstance(error, InputError):
                raise
            if "automatic conversion" in str(error):  # Such as a missing expert, which would fail with values too.
                raise self._unloadable(error) from None
            raise Untraceable(f"transformers needs its weights to build it ({first_line(error)})") from None

    def refused(self, problem: str) -> InputError:
        return self.source.error(f"this {self.source.config.get('model_type')} model {problem}. Write a task for it.")

    def failed(self, error: Exception) -> InputError:
        cause = f"{type(error).__name__}: {first_line(error)}"
        if self.source.overrides:
            return self.source.error(f"with {named_in(cause, self.source.overrides)}, the model fails ({cause}).")
        return self.refused(f"fails on rows of token ids alone ({cause})")

    def _stored(self) -> dict[str, StoredTensor] | None:
        stored = read_headers(self.source)
        if stored is None:
            return None
        # Checked first, since quantised weights have other shapes or names, and the error would blame those.
        for name, tensor in stored.items():
            is_stack_of_bytes = len(tensor.shape) == 3 and tensor.dtype.startswith(("F8", "I8", "U8"))
            if name.endswith("weight") or is_stack_of_bytes:  # The names of stacked experts end otherwise.
                tensor.require_unquantised()
        return stored

    def _completed(self, model: Any, vocab_size: int) -> nn.Module:
        stored = model.config.get_text_config().vocab_size
        is_cut_by_adapter = self.source.adapter is not None and 0 < vocab_size < stored
        if vocab_size > stored or is_cut_by_adapter:
            loading.grow_vocabulary(model, vocab_size)
        return self._for_training(model)

    def _for_training(self, model: nn.Module) -> nn.Module:
        for module in model.modules():
            if isinstance(module, nn.Dropout) and self.keys.dropout == 0:  # Some rates have no key in the config.
                module.p = 0.0
        for positions in _table_positions(model):
            require_room(self.seq_len, positions, self.source.name)
        return model.train()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns an error of `transformers` into one that names `model.pretrained`."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each model's class fails in its own way.
            raise self._unloadable(error) from None

    def _unloadable(self, error: Exception) -> InputError:
        if isinstance(error, KeyError) and error.args and error.args[0] in _rotary_types(self.source.config):
            return self.source.error(
                f"its config.json has the rotary type {error.args[0]!r}, which transformers "
                f"{transformers().__version__} does not know. Upgrade transformers, or mend that file."
            )
        model_type = self.source.config.get("model_type")
        cause = f" with {named_in(first_line(error), self.source.overrides)}" if self.source.overrides else ""
        return self.source.error(f"transformers cannot load this {model_type} model{cause}: {first_line(error)}.")


def _declared_positions(config: Any) -> int | None:
    for key in _POSITIONS:
        value = getattr(config, key, None)
        if isinstance(value, int) and value > 0:
            return value
    return None


def _table_positions(model: nn.Module) -> Iterator[int]:
    """How many tokens each table of position embeddings has room for."""
    for name, module in model.named_modules():
        if not name.endswith("embeddings.position_embeddings"):
            continue
        table = getattr(module, "weight", None)
        if isinstance(table, Tensor):
            padding_index = getattr(module, "padding_idx", None)  # RoBERTa and its kin count from there.
            skipped = 0 if padding_index is None else padding_index + 1
            yield len(table) - skipped


def _auto(style: Style) -> Any:
    return getattr(transformers(), _CLASSES[style])


def _rotary_types(settings: Mapping[str, Any], is_rotary: bool = False) -> Iterator[object]:
    """Every rotary type in a `config.json`, however deeply it is nested."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _rotary_types(value, is_rotary or key.startswith("rope"))
        elif is_rotary and key in ("rope_type", "type"):
            yield value


def _set_dropout(config: Any, rate: float) -> None:
    """Sets every dropout rate in a config and in those inside it. A rate of 0 also turns off dropping whole layers."""
    for key, value in list(vars(config).items()):
        if hasattr(value, "model_type"):
            _set_dropout(value, rate)
        elif type(value) not in (int, float):
            continue
        elif rate == 0 and (_DROPOUT.search(key) or _DROPS_LAYERS.search(key)):
            setattr(config, key, type(value)(0))  # Some configs insist on the type.
        elif _DROPOUT.search(key):
            setattr(config, key, float(rate))
