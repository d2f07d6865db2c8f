"""How the first edition of the rules read files. Only a run that began with it uses this."""

from collections.abc import Iterator
from pathlib import Path

from fsspec.utils import infer_compression

from gacc.recipes.data.formats import delimited, detection, readers
from gacc.recipes.data.formats.rows import Advance, Document, Fields, Label

_ENDINGS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
}


def training_format_of(path: Path, fields: Fields) -> str:
    """It knew fewer endings, and of the compressions only gzip."""
    name = path.name.lower()
    if infer_compression(name) not in (None, "gzip"):
        return format_of(path, fields)
    return _ENDINGS.get(Path(name.removesuffix(".gz")).suffix, "text")


def format_of(path: Path, fields: Fields) -> str:
    """It never looked at a file's first line."""
    return detection.named_format(path) or "text"


def read(format: str, path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    """It let a table have values in last columns with no name, and took each label just as the file spells it."""
    if format in ("csv", "tsv"):
        documents = delimited.read(path, fields, advance, allows_unnamed_columns=True)
    else:
        documents = readers.read(format, path, fields, advance)
    for document in documents:
        if document.label is None:
            yield document
        else:
            yield document._replace(label=Label(document.label.value))
