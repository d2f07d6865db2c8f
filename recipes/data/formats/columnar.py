"""Reads Parquet and Arrow, a few rows at a time however large the file's row groups are."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.recipes.data.formats import arrow_values, decoding
from gacc.recipes.data.formats.rows import Advance, Document, Fields

_BATCH_ROWS = 128

_Table = tuple[Any, Callable[[list[str]], Iterator[Any]]]
"""A file's schema, and its record batches, which hold at least the given columns."""


def read_parquet(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    return _read(path, fields, advance, "Parquet", _parquet)


def read_arrow(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    return _read(path, fields, advance, "Arrow", _arrow)


def _parquet(file: IO[bytes]) -> _Table:
    """Reads Parquet a batch at a time, with no read-ahead, so that memory stays bounded."""
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=decoding.BLOCK, pre_buffer=False)
    return table.schema_arrow, lambda columns: table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)


def _arrow(file: IO[bytes]) -> _Table:
    """Reads Arrow's stream format, which `datasets` writes, and its file format."""
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    table = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    return table.schema, lambda _: iter(table) if is_stream else map(table.get_batch, range(table.num_record_batches))


def _read(
    path: Path, fields: Fields, advance: Advance, kind: str, open_table: Callable[[IO[bytes]], _Table]
) -> Iterator[Document]:
    try:
        import pyarrow  # noqa: F401
    except ImportError:
        raise InputError(f"{path}: reading {kind} needs pyarrow. Run: pip install pyarrow") from None
    number, done, size = 0, 0, path.stat().st_size
    try:
        with ExitStack() as stack:
            schema, batches = open_table(file := _seekable(path, stack))
            columns = [schema.names[place] for place in fields.find(schema.names, str(path))]
            classes = _classes(schema, columns[-1]) if fields.has_label(columns) and not fields.legacy else []
            # Parquet's numbers stay the labels, as evaluation files in other formats have them.
            labels = classes if kind == "Arrow" else list(map(str, range(len(classes))))
            for batch in batches(list(dict.fromkeys(columns))):
                advance((reached := max(min(file.tell(), size), done)) - done)
                done = reached
                for values in zip(*(batch.column(name) for name in columns), strict=True):
                    row = [value.as_py() for value in values]
                    if fields.reads_as_json():
                        row = [arrow_values.as_json(each, value.type) for each, value in zip(row, values, strict=True)]
                    number += 1
                    yield fields.document(row, f"{path}, row {number}", labels, names=columns, kind="columns")
    except InputError:
        raise
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise InputError(f"{path}, row {number + 1}: byte 0x{byte:02x} is not valid UTF-8. Mend the row.") from None
    except Exception as error:  # pyarrow and each decompressor have their own classes.
        raise InputError(
            f"{path}, at or after row {number + 1}: cannot be read as {kind} ({first_line(error)}). "
            "Copy the file again, or set data.format to its real format."
        ) from None


def _classes(schema: Any, column: str) -> list[str]:
    """The names of a column of `ClassLabel`, or of lists of it, which `datasets` keeps in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    feature = features.get(column)
    if isinstance(feature, list) and feature:
        feature = feature[0]
    elif isinstance(feature, dict):
        feature = feature.get("feature", feature)
    return list(feature.get("names") or []) if isinstance(feature, dict) else []


def _seekable(path: Path, stack: ExitStack) -> IO[bytes]:
    """Opens a file for seeking, since Parquet is read from its end. A compressed file is unpacked first."""
    content, raw = stack.enter_context(decoding.unpacked(path))
    if content is raw:
        return raw
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(content, copy)
    copy.seek(0)
    return copy
