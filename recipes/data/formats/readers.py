"""The file formats that hold text.

To add one, write a module with a `Reader`, give it a row in `FORMATS`, and add its name to `Format` in
`recipes/settings.py`. Token files need no reader, since `tokens.py` finds their ids where they lie.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gacc.recipes.data.formats import columnar, delimited, json_rows, plain_text
from gacc.recipes.data.formats.rows import Advance, Document, Fields

Reader = Callable[[Path, Fields, Advance], Iterator[Document]]


class FileFormat(NamedTuple):
    read: Reader
    endings: tuple[str, ...]


FORMATS = {
    "text": FileFormat(plain_text.read, ()),  # Any other ending.
    "jsonl": FileFormat(json_rows.read, (".jsonl", ".ndjson", ".jl", ".jsonlines", ".ldjson")),
    "json": FileFormat(json_rows.read, (".json",)),
    "csv": FileFormat(delimited.read, (".csv", ".psv")),
    "tsv": FileFormat(delimited.read, (".tsv", ".tab")),
    "parquet": FileFormat(columnar.read_parquet, (".parquet", ".pq", ".parq")),
    "arrow": FileFormat(columnar.read_arrow, (".arrow", ".arrows", ".feather", ".ipc")),
}
"""By the value of `data.format`."""


def read(format: str, path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    return FORMATS[format].read(path, fields, advance)
