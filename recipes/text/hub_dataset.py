"""`hf:NAME[:CONFIG][@SPLIT]`: a dataset through the optional `datasets` package."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import expanded, file_lock, write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.pretrained import hub
from gacc.recipes.text import cache
from gacc.recipes.text.formats.rows import Advance, Document, Fields

log = logging.getLogger(__name__)

PREFIX = "hf:"

_SPLITS = {"path": ("train",), "eval_path": ("validation", "valid", "dev", "test")}
_BATCH_ROWS = 128


class _Split(NamedTuple):
    rows: Any
    fingerprint: str


class HubDataset:
    def __init__(self, spec: str, key: str, fields: Fields) -> None:
        self.name, self._fields = f"{key}: {spec}", fields
        self._rows, fingerprint = _load(spec, key)
        names = self._rows.column_names
        self._columns = [names[place] for place in fields.find(names, self.name)]
        self.size = len(self._rows)
        self.digest = cache.digest(spec, fingerprint, self.size, fields.cache_key())

    def describe(self) -> dict[str, str]:
        return {"read": f"{self.size:,} rows"}

    def documents(self, advance: Advance) -> Iterator[Document]:
        classes = _classes(self._rows.features[self._columns[-1]]) if self._fields.label else ()
        number = 0
        for batch in self._rows.select_columns(list(dict.fromkeys(self._columns))).iter(_BATCH_ROWS):
            for row in zip(*(batch[name] for name in self._columns), strict=True):
                number += 1
                advance(1)
                where = f"{self.name}, row {number}"
                yield self._fields.document(row, where, classes, names=self._columns, kind="columns")


def _classes(feature: Any) -> Sequence[str]:
    """The names of a `ClassLabel`, or of the one that a list holds."""
    item = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    return getattr(item, "names", None) or ()


def saved_split(spec: str) -> str | None:
    """The folder that an `eval_path` reads, if it names one that `save_to_disk` wrote."""
    name, _, split = _parse(spec)
    folder = expanded(name)
    names = (split,) if split else _SPLITS["eval_path"]
    candidates = (folder, *(folder / each for each in names))
    return next((str(each) for each in candidates if (each / "state.json").is_file()), None)


def _parse(spec: str) -> tuple[str, str, str]:
    """The name, the config and the split, of which the last two may be empty."""
    rest, _, split = spec.removeprefix(PREFIX).partition("@")
    name, _, config = rest.partition(":")
    return name, config, split


def _load(spec: str, key: str) -> _Split:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{key}={spec} needs the datasets package. Run: pip install datasets") from None
    name, config, split = _parse(spec)
    folder, usual = expanded(name), _SPLITS[key.rpartition(".")[2]]
    try:
        if not config and any((folder / file).is_file() for file in ("dataset_dict.json", "state.json")):
            saved = datasets.load_from_disk(str(folder))
            splits = _as_splits(saved if isinstance(saved, dict) else {usual[0]: saved})
        elif folder.is_dir():
            splits = _as_splits(datasets.load_dataset(str(folder) if name.startswith("~") else name, config or None))
        else:
            splits = _fetch(name, config)
    except Exception as error:  # The package raises many classes, its HTTP client's among them.
        raise InputError(
            f"{key}={spec} could not be loaded ({type(error).__name__}: {first_line(error)}). The form is "
            "hf:NAME[:CONFIG][@SPLIT]. With no network, run `gacc prepare` first on a machine that has one and "
            f"shares HF_HOME, or copy the dataset's files to a local folder and set {key}=FOLDER."
        ) from None
    choices = (split,) if split else usual
    if (chosen := next((choice for choice in choices if choice in splits), None)) is None:
        raise InputError(f"{key}={spec} has no split {choices[0]}. End it with one of: @{', @'.join(splits)}.")
    return splits[chosen]


def _as_splits(loaded: Mapping[Any, Any]) -> dict[str, _Split]:
    return {str(name): _Split(rows, rows._fingerprint) for name, rows in loaded.items()}


def _fetch(name: str, config: str) -> dict[str, _Split]:
    """A dataset on the hub. One process asks for it, and leaves a receipt by which all others open its Arrow files.

    `load_dataset` would ask the hub again each time, even for a dataset that it has whole.
    """
    import datasets
    from huggingface_hub import constants

    known_as = cache.digest(str(datasets.config.HF_DATASETS_CACHE), name, config)
    receipt = Path(constants.HF_ASSETS_CACHE, "gacc", "datasets", f"{known_as}.json")
    if splits := _fetched_before(receipt):
        return splits
    with file_lock(receipt.with_suffix(".lock"), lambda: log.info("Waiting while another process fetches %s", name)):
        if splits := _fetched_before(receipt):
            return splits
        splits = _as_splits(hub.with_retries(lambda: datasets.load_dataset(name, config or None), name))
        listed = {
            split: {"files": [file["filename"] for file in rows.cache_files], "fingerprint": fingerprint}
            for split, (rows, fingerprint) in splits.items()
        }
        with contextlib.suppress(OSError):
            write_atomically(receipt, json.dumps(listed))
    return splits


def _fetched_before(receipt: Path) -> dict[str, _Split] | None:
    """The splits that a receipt lists, if all their files are still there."""
    import datasets

    with contextlib.suppress(OSError, ValueError):
        splits = {}
        for split, listed in json.loads(receipt.read_bytes()).items():
            shards = [datasets.Dataset.from_file(file) for file in listed["files"]]
            splits[split] = _Split(datasets.concatenate_datasets(shards), listed["fingerprint"])
        return splits
    return None
