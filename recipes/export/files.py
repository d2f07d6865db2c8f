"""What an export carries beside its weights, so that `transformers` gives the score that gacc reported."""

import contextlib
import copy
import glob
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded, write_atomically
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.export.export_tokenizer import write_tokenizer
from gacc.recipes.hub.original import Original
from gacc.recipes.hub.source import GENERATION, PROCESSORS, Pretrained
from gacc.recipes.settings import named_paths


@dataclass(frozen=True)
class Export:
    corpus: Corpus
    source: Pretrained | None
    pad_id: int | None = None
    """The id that a classifier's rows were padded with."""
    feeds_types: bool = False
    """Whether the model was given the token types of pairs."""

    def keep(self, unused: Callable[[Original], Collection[str]], with_weights: bool) -> None:
        """Copies what an export takes from the source into a new run's folder.

        `unused` names the stored tensors that do not train. A run that needs its source anyway is not `with_weights`.
        """
        if self.source and self.source.has_saved_settings:
            original = Original(self.source)
            original.keep(unused(original) if with_weights else (), self._data_files())

    def complete(self, folder: Path) -> None:
        """Adds the source's other files and the tokenizer to a folder that holds the weights and `config.json`."""
        config = json.loads((folder / "config.json").read_bytes())
        if self.source:
            Original(self.source).copy_files(folder, self._data_files())
        for name in PROCESSORS:
            if self.source and (settings := self.source.settings(name)) is not None:
                _write(folder / name, settings)
        if self.corpus.style == "causal":
            _write(folder / GENERATION, self._generation(config))
            _write(folder / "config.json", config)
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

    def _data_files(self) -> set[Path]:
        """The run's data may lie in the model's folder, and is no part of the model."""
        run = self.source and self.source.run_dir
        folders = [Path(), *(run_folder.modules(run) if run else ())]  # The run may have had another working directory.
        named = [str(folder / expanded(path)) for folder in folders for path in named_paths(self.corpus.data)]
        matches = [match for path in named for match in glob.glob(path, recursive=True)]  # noqa: PTH207
        return {Path(path).resolve() for path in (*named, *matches)}

    def _source_config(self) -> dict[str, Any]:
        """A copy, since `_generation` may change it."""
        return copy.deepcopy(self.source.config) if self.source else {}

    def _generation(self, config: dict[str, Any]) -> dict[str, Any]:
        """The settings for generation, which stops at the token that ended each document or turn in training.

        With a tokenizer other than the model's own, it also puts the special ids right in `config`.
        """
        tokenizer = self.corpus.tokenizer
        text_config = config.get("text_config") or config
        stored = self.source and self.source.settings(GENERATION)
        generation = stored or {key: _setting(config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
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


def _setting(config: dict[str, Any], key: str) -> Any:
    """As in `transformers`, a value beside `text_config` comes before one inside it."""
    return (config.get("text_config") or {}).get(key) if config.get(key) is None else config[key]


def _listed(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _write(path: Path, settings: dict[str, Any]) -> None:
    """A file that has these settings already keeps its bytes."""
    with contextlib.suppress(OSError, ValueError):
        if json.loads(path.read_bytes()) == settings:
            return
    write_atomically(path, json.dumps(settings, indent=2) + "\n")
