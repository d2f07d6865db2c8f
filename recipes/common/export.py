"""What an export carries beside its weights, so that `transformers` gives the score that gacc reported."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gacc.launcher.io.files import write_atomically
from gacc.recipes.common.export_tokenizer import write_tokenizer
from gacc.recipes.pretrained.source import GENERATION, PROCESSORS, Pretrained
from gacc.recipes.text.corpus import Corpus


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
        write_tokenizer(self.corpus, config, folder, self.pad_id, self.feeds_types)

    def complete_adapter(self, folder: Path) -> None:
        """Adds the tokenizer and the end tokens to a folder that holds an adapter."""
        config = self._source_config()
        if self.corpus.style == "causal":
            _write(folder / GENERATION, self._generation(config))
        write_tokenizer(self.corpus, config, folder, self.pad_id, self.feeds_types)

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
        if added := [id for id in self.corpus.stop_ids() if id not in ends]:
            ends = [*ends, *added]
            generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
        return generation


def _listed(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _write(path: Path, settings: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(settings, indent=2, sort_keys=True) + "\n")
