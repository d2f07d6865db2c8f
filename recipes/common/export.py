"""What an export carries beside its weights, so that `transformers` gives the score that gacc reported."""

import copy
import json
import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gacc.launcher.io.files import write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.pretrained.source import GENERATION, PROCESSORS, Pretrained
from gacc.recipes.text import loading
from gacc.recipes.text.corpus import Corpus

log = logging.getLogger(__name__)

_SAMPLE = " A naïve Test,  of 12345 tokens: 文字.\n\tNext"
_WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
_WITHOUT_TYPES = ["input_ids", "attention_mask"]


@dataclass(frozen=True)
class Export:
    corpus: Corpus
    source: Pretrained | None
    pad_id: int | None = None
    """The id that a classifier's rows were padded with."""
    feeds_types: bool = False
    """Whether the model was given the token types of pairs."""

    def complete(self, folder: Path) -> None:
        """Adds the tokenizer and the other settings to a folder that holds the weights and `config.json`."""
        config = json.loads((folder / "config.json").read_bytes())
        for name in PROCESSORS:
            if self.source and (settings := self.source.settings(name)) is not None:
                _write(folder / name, settings)
        if self.corpus.style == "causal":
            generation = self._generation(config)
            if self.source is None or self.corpus.data.tokenizer is not None:
                _write(folder / "config.json", config)
            _write(folder / GENERATION, generation)
        self._write_tokenizer(config, folder)

    def complete_adapter(self, folder: Path) -> None:
        """Adds the tokenizer and the end tokens to a folder that holds an adapter."""
        config = self._source_config()
        if self.corpus.style == "causal":
            _write(folder / GENERATION, self._generation(config))
        self._write_tokenizer(config, folder)

    def end_ids(self) -> list[int]:
        """The ids at which generation stops."""
        return _listed(self._generation(self._source_config()).get("eos_token_id"))

    def _source_config(self) -> dict[str, Any]:
        """A copy, since `_generation` may change it."""
        return copy.deepcopy(self.source.config) if self.source else {}

    def _generation(self, config: dict[str, Any]) -> dict[str, Any]:
        """The settings for generation, which stops at the token that ended each document or turn in training.

        With a tokenizer other than the model's own, it also puts the special ids right in `config`.
        """
        tokenizer, text_config = self.corpus.tokenizer, config.get("text_config") or config
        stored = self.source and self.source.settings(GENERATION)
        generation = stored or {key: text_config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        opening, closing = tokenizer.document_frame
        end = closing[-1] if closing else None
        if self.source is None or self.corpus.data.tokenizer is not None:
            ids = {"bos_token_id": opening[0] if opening else end, "eos_token_id": end}
            generation |= ids | {"pad_token_id": tokenizer.pad_id}
            for settings in config, text_config:
                settings |= {key: id for key, id in ids.items() if key in settings or settings is text_config}
        ends = _listed(generation.get("eos_token_id"))
        if (trained := self.corpus.end_id()) is not None and trained not in ends:
            generation["eos_token_id"] = [*ends, trained] if ends else trained
        return generation

    def _write_tokenizer(self, config: dict[str, Any], folder: Path) -> None:
        tokenizer = self.corpus.tokenizer
        changes: dict[str, Any] = {}
        if self.corpus.data.pair_field is not None:
            changes["model_input_names"] = _WITH_TYPES if self.feeds_types else _WITHOUT_TYPES
        elif any(tokenizer.backend.encode("a").type_ids):  # A single text is fed with no token types.
            changes["model_input_names"] = _WITHOUT_TYPES
        elif (config.get("type_vocab_size") or 0) > 1:  # For pairs of texts. A generic tokenizer omits them.
            changes["model_input_names"] = _WITH_TYPES
        if self.corpus.style == "labelled":
            changes |= {
                "padding_side": "right",
                "truncation_side": "right",
                "model_max_length": self.corpus.data.seq_len,
            }
            changes |= {"split_special_tokens": True} if self.corpus.rules.literal else {}
            changes |= {} if self.pad_id is None else {"pad_token": tokenizer.backend.id_to_token(self.pad_id)}
        tokenizer.save(folder, changes)
        if self._difference(folder):  # Its class rebuilds the tokenizer, and not as it was trained.
            tokenizer.save(folder, changes | {"tokenizer_class": "PreTrainedTokenizerFast"})
            if difference := self._difference(folder):
                log.warning("AutoTokenizer on this export %s. Use PreTrainedTokenizerFast instead.", difference)

    def _difference(self, folder: Path) -> str | None:
        is_read_by_gacc = loading.is_read_by_gacc(folder)
        if not is_read_by_gacc and find_spec("transformers") is None:
            return None
        texts: list[Any] = [_SAMPLE] * (1 if self.corpus.data.pair_field is None else 2)
        try:
            if is_read_by_gacc:
                ids = loading.load(str(folder / "tokenizer.json"), "OUT_DIR").backend.encode(*texts).ids
            else:
                ids = loading.from_transformers(folder)(*texts, verbose=False).input_ids
        except Exception as error:  # Each class fails in its own way.
            return f"fails ({first_line(error)})"
        return None if ids == self.corpus.tokenizer.backend.encode(*texts).ids else "gives other ids than were trained"


def _listed(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _write(path: Path, settings: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(settings, indent=2, sort_keys=True) + "\n")
