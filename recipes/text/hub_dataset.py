"""`hf:NAME[:CONFIG][@SPLIT]`: a dataset through the optional `datasets` package."""

from collections.abc import Iterator, Sequence
from typing import Any

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import expanded
from gacc.launcher.io.text import first_line
from gacc.recipes.text import cache
from gacc.recipes.text.formats.rows import Advance, Document, Fields

PREFIX = "hf:"

_SPLITS = {"path": ("train",), "eval_path": ("validation", "valid", "dev", "test")}
_BATCH_ROWS = 128


class HubDataset:
    def __init__(self, spec: str, key: str, fields: Fields) -> None:
        self.name, self._fields = f"{key}: {spec}", fields
        self._rows = _load(spec, key)
        names = self._rows.column_names
        self._columns = [names[place] for place in fields.find(names, self.name)]
        self.size = len(self._rows)
        self.digest = cache.digest(spec, self._rows._fingerprint, self.size, fields.cache_key())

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


def _load(spec: str, key: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{key}={spec} needs the datasets package. Run: pip install datasets") from None
    rest, _, split = spec.removeprefix(PREFIX).partition("@")
    name, _, config = rest.partition(":")
    folder = expanded(name)
    try:
        if not config and any((folder / file).is_file() for file in ("dataset_dict.json", "state.json")):
            splits = datasets.load_from_disk(str(folder))
        else:
            splits = datasets.load_dataset(str(folder) if name.startswith("~") else name, config or None)
    except Exception as error:  # The package raises many classes, its HTTP client's among them.
        raise InputError(
            f"{key}={spec} could not be loaded ({type(error).__name__}: {first_line(error)}). The form is "
            "hf:NAME[:CONFIG][@SPLIT]. With no network, run `gacc prepare` first on a machine that has one and "
            f"shares HF_HOME, or copy the dataset's files to a local folder and set {key}=FOLDER."
        ) from None
    usual = _SPLITS[key.rpartition(".")[2]]
    if not isinstance(splits, dict):
        splits = {usual[0]: splits}
    choices = (split,) if split else usual
    if (chosen := next((choice for choice in choices if choice in splits), None)) is None:
        raise InputError(f"{key}={spec} has no split {choices[0]}. End it with one of: @{', @'.join(splits)}.")
    return splits[chosen]
