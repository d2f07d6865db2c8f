"""`hf:NAME[:CONFIG][@SPLIT]`: a dataset through the optional `datasets` package."""

import contextlib
import glob
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import expanded, file_lock, write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.data import cache
from gacc.recipes.data.edition import Edition
from gacc.recipes.data.formats import arrow_values
from gacc.recipes.data.formats.rows import Advance, Document, Fields
from gacc.recipes.data.sources.source import reading_key
from gacc.recipes.hub import hub

log = logging.getLogger(__name__)

PREFIX = "hf:"

_SPLITS = {"path": ("train",), "eval_path": ("validation", "valid", "dev", "test")}
_STATE = "state.json"
_SPLIT_LIST = "dataset_dict.json"
_BATCH_ROWS = 128
_SLICE = re.compile(r"(?<=\w)\[(-?\d+%?)?:(-?\d+%?)?\]$")

T = TypeVar("T")


class _Split(NamedTuple):
    rows: Any
    fingerprint: str


class HubDataset:
    def __init__(
        self,
        spec: str,
        key: str,
        fields: Fields,
        edition: Edition,
        only: Sequence[Path] = (),
        lines: Mapping[str, str] | None = None,
    ) -> None:
        """With `only`, it reads those of the `local_files`, and the summary's `lines` say what is left out."""
        self.name = f"{key}: {spec}"
        self._fields = fields
        self._lines = lines or {}
        rows, fingerprint = _load_only(only, spec, key) if only else _load(spec, key)
        self._rows = _sliced(rows, spec)
        names = self._rows.column_names
        self._columns = [names[place] for place in fields.find(names, self.name)]
        self.size = len(self._rows)
        self.digest = cache.digest(spec, fingerprint, self.size, reading_key(fields, edition))

    def describe(self) -> dict[str, str]:
        return {**self._lines, "read": f"{self.size:,} rows"}

    def documents(self, advance: Advance) -> Iterator[Document]:
        classes = _classes(self._rows.features[self._columns[-1]]) if self._fields.label else ()
        types = [self._rows.features.arrow_schema.field(name).type for name in self._columns]
        number = 0
        for batch in self._rows.select_columns(list(dict.fromkeys(self._columns))).iter(_BATCH_ROWS):
            for row in zip(*(batch[name] for name in self._columns), strict=True):
                number += 1
                advance(1)
                where = f"{self.name}, row {number}"
                if self._fields.reads_as_json():
                    row = tuple(map(_as_json, row, types))
                yield self._fields.document(row, where, classes, names=self._columns, storage="columns")


def _as_json(value: Any, arrow_type: Any) -> Any:
    return arrow_values.as_json(value, arrow_type, parse=lambda parsed: parsed)  # `datasets` has parsed the JSON.


def _classes(feature: Any) -> Sequence[str]:
    """The names of a `ClassLabel`, or of the one that a list holds."""
    item = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    return getattr(item, "names", None) or ()


def local_files(spec: str, key: str) -> list[Path]:
    """The files that a split of a local folder is read from. Empty for a dataset on the hub."""
    name, config, _ = parse(spec)
    folder = expanded(name)
    if not folder.is_dir():
        return []
    with _loading(spec, key) as datasets:
        if not _is_saved(folder, config):
            listed = datasets.load_dataset_builder(_for_datasets(name), config or None).config.data_files
        elif (folder / _STATE).is_file():
            listed = {_usual_splits(key)[0]: _saved_files(folder)}
        else:
            splits = json.loads((folder / _SPLIT_LIST).read_bytes())["splits"]
            listed = {split: _saved_files(folder / split) for split in splits}
    by_split = {str(split): files for split, files in listed.items()}
    return [Path(file) for file in _chosen(by_split, spec, key)]


def _saved_files(folder: Path) -> list[Path]:
    state = json.loads((folder / _STATE).read_bytes())
    return [folder / file["filename"] for file in state["_data_files"]]


def parse(spec: str) -> tuple[str, str, str]:
    """The name, the config and the split, of which the last two may be empty."""
    rest, _, split = spec.removeprefix(PREFIX).partition("@")
    name, _, config = rest.partition(":")
    return name, config, _SLICE.sub("", split)


def _sliced(rows: Any, spec: str) -> Any:
    """The rows that a split such as `train[:500]` or `train[10%:20%]` names, rounded as in `datasets`."""
    match = _SLICE.search(spec.partition("@")[2])
    if match is None:
        return rows

    def place(bound: str | None) -> int | None:
        if bound is None:
            return None
        return round(int(bound[:-1]) * len(rows) / 100) if bound.endswith("%") else int(bound)

    chosen = range(len(rows))[place(match[1]) : place(match[2])]
    if not chosen:
        raise InputError(f"{spec} names none of the split's {len(rows):,} rows. Widen the slice.")
    return rows.select(chosen)


def _usual_splits(key: str) -> tuple[str, ...]:
    return _SPLITS[key.rpartition(".")[2]]


def _is_saved(folder: Path, config: str) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return not config and any((folder / file).is_file() for file in (_SPLIT_LIST, _STATE))


def _for_datasets(name: str) -> str:
    """A folder's name for `datasets`, which does not expand `~`."""
    return str(expanded(name)) if name.startswith("~") else name


@contextlib.contextmanager
def _loading(spec: str, key: str) -> Iterator[Any]:
    """Yields the `datasets` package, and explains its errors."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{key}={spec} needs the datasets package. In gacc's folder, run: pip install '.[data]'"
        ) from None
    try:
        yield datasets
    except Exception as error:  # The package raises many classes, its HTTP client's among them.
        raise InputError(
            f"{key}={spec} could not be loaded ({type(error).__name__}: {first_line(error)}). The form is "
            "hf:NAME[:CONFIG][@SPLIT]. With no network, run `gacc prepare` first on a machine that has one and "
            f"shares HF_HOME, or copy the dataset's files to a local folder and set {key}=FOLDER."
        ) from None


def _chosen(splits: Mapping[str, T], spec: str, key: str) -> T:
    """The split that `spec` names, or else the usual one for `key`."""
    _, _, split = parse(spec)
    choices = (split,) if split else _usual_splits(key)
    for choice in choices:
        if choice in splits:
            return splits[choice]
    raise InputError(f"{key}={spec} has no split {choices[0]}. End it with one of: @{', @'.join(splits)}.")


def _load(spec: str, key: str) -> _Split:
    name, config, _ = parse(spec)
    folder = expanded(name)
    with _loading(spec, key) as datasets:
        if _is_saved(folder, config):
            saved = datasets.load_from_disk(str(folder))
            splits = _as_splits(saved if isinstance(saved, dict) else {_usual_splits(key)[0]: saved})
        elif folder.is_dir():
            splits = _as_splits(datasets.load_dataset(_for_datasets(name), config or None))
        else:
            splits = _fetch(name, config)
    return _chosen(splits, spec, key)


def _load_only(files: Sequence[Path], spec: str, key: str) -> _Split:
    name, config, _ = parse(spec)
    with _loading(spec, key) as datasets:
        if _is_saved(expanded(name), config):
            rows = datasets.concatenate_datasets([datasets.Dataset.from_file(str(file)) for file in files])
        else:
            patterns = [glob.escape(str(file)) for file in files]
            rows = datasets.load_dataset(_for_datasets(name), config or None, data_files=patterns, split="train")
    return _Split(rows, rows._fingerprint)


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
