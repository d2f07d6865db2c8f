"""What an export carries beside its weights, so that `transformers` gives the score that gacc reported."""

import contextlib
import glob
import itertools
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gacc.launcher.io import run_folder
from gacc.launcher.io.export_files import BASE_CARD, CARD
from gacc.launcher.io.files import expanded, write_atomically
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.export.export_tokenizer import write_tokenizer
from gacc.recipes.hub.original import Original
from gacc.recipes.hub.overrides import TOKEN_IDS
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

        `unused` names the stored tensors that do not train. They are copied only `with_weights`, which is false for
        a LoRA run that needs its source anyway.
        """
        if self.source and self.source.has_saved_settings:
            original = Original(self.source)
            original.keep(unused(original) if with_weights else (), self._data_files())

    def complete(self, folder: Path) -> None:
        """Adds the source's other files and the tokenizer to a folder that holds the weights and `config.json`."""
        config = json.loads((folder / "config.json").read_bytes())
        if self.source:
            Original(self.source).export_files(folder, self._data_files())
            _set_card_aside(folder)
            for name in PROCESSORS:
                settings = self.source.settings(name)
                if settings is not None:
                    _write(folder / name, settings)
        if self.corpus.style == "causal":
            _write(folder / GENERATION, self._generation(config))
            _write(folder / "config.json", self._with_trained_ids(config))
        write_tokenizer(self.corpus, config, folder, self.pad_id, self.feeds_types)

    def complete_adapter(self, folder: Path) -> None:
        """Adds the tokenizer and the end tokens to a folder that holds an adapter."""
        config = self._source_config()
        if self.corpus.style == "causal":
            _write(folder / GENERATION, self._generation(config))
        write_tokenizer(self.corpus, config, folder, self.pad_id, self.feeds_types)

    def end_ids(self) -> list[int]:
        """The ids at which generation stops."""
        generation = self._generation(self._source_config())
        return _listed(generation.get("eos_token_id"))

    def _data_files(self) -> set[Path]:
        """The real paths of the run's data, which may lie in the model's folder but is no part of the model."""
        folders = [Path()]
        if self.source and self.source.run_dir:  # The run may have had another working directory.
            folders += run_folder.modules(self.source.run_dir)
        paths = []
        for folder, name in itertools.product(folders, named_paths(self.corpus.data)):
            pattern = str(folder / expanded(name))
            paths += [pattern, *glob.glob(pattern, recursive=True)]  # noqa: PTH207
        return {Path(path).resolve() for path in paths}

    def _source_config(self) -> dict[str, Any]:
        return self.source.config if self.source else {}

    @property
    def _has_other_tokenizer(self) -> bool:
        """Whether the run's tokenizer is not the source model's, so that the source's special ids mean nothing."""
        return self.source is None or self.corpus.data.tokenizer is not None

    def _document_ids(self) -> dict[str, int | None]:
        """The ids that began and ended a document in training. With no opening token, the closing one serves."""
        opening, closing = self.corpus.tokenizer.document_frame
        end = closing[-1] if closing else None
        start = opening[0] if opening else end
        return {"bos_token_id": start, "eos_token_id": end}

    def _overridden_ids(self) -> dict[str, Any]:
        """The special ids that `model.config` sets, which come before the source's and the tokenizer's."""
        overrides = self.source.overrides if self.source else ()
        return {override.path[-1]: override.value for override in overrides if override.path[-1] in TOKEN_IDS}

    def _with_trained_ids(self, config: dict[str, Any]) -> dict[str, Any]:
        """`config` with the special ids of the run's tokenizer."""
        if not self._has_other_tokenizer:
            return config
        ids = self._document_ids() | self._overridden_ids()
        if not config.get("text_config"):
            return config | ids
        repeated_outside = {key: id for key, id in ids.items() if key in config}
        return config | repeated_outside | {"text_config": config["text_config"] | ids}

    def _generation(self, config: dict[str, Any]) -> dict[str, Any]:
        """The settings for generation, which stops at the token that ended each document or turn in training."""
        generation = self.source.settings(GENERATION) if self.source else None
        if not generation:
            generation = {key: _setting(config, key) for key in TOKEN_IDS}
        if self._has_other_tokenizer:
            generation |= self._document_ids()
            generation["pad_token_id"] = self.corpus.tokenizer.pad_id
        generation |= self._overridden_ids()

        ends = _listed(generation.get("eos_token_id"))
        new_ends = [id for id in self.corpus.stop_ids() if id not in ends]
        if new_ends:
            ends = ends + new_ends
            generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
        return generation


def _set_card_aside(folder: Path) -> None:
    """Frees `README.md` for the export's own card. If the source is an export too, its base's card follows its own."""
    cards = [path.read_bytes() for path in (folder / CARD, folder / BASE_CARD) if path.is_file()]
    if cards:
        (folder / BASE_CARD).write_bytes(b"\n\n---\n\n".join(cards))
        (folder / CARD).unlink(missing_ok=True)


def _setting(config: dict[str, Any], key: str) -> Any:
    """As in `transformers`, a value beside `text_config` comes before one inside it."""
    if config.get(key) is not None:
        return config[key]
    text_config = config.get("text_config") or {}
    return text_config.get(key)


def _listed(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _write(path: Path, settings: dict[str, Any]) -> None:
    """Writes a JSON file, unless it has these settings already. The source's file then keeps its bytes."""
    with contextlib.suppress(OSError, ValueError):
        if json.loads(path.read_bytes()) == settings:
            return
    write_atomically(path, json.dumps(settings, indent=2) + "\n")
