"""Reads Parquet and Arrow, a few rows at a time however large the file's row groups are."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.recipes.data.formats import arrow_values, decoding
from gacc.recipes.data.formats.rows import Advance, Document, Fields

_BATCH_ROWS = 128


class _Table(NamedTuple):
    schema: Any
    batches: Callable[[list[str]], Iterator[Any]]
    """Gives record batches that hold at least the given columns."""
    names_classes: bool
    """Whether a `ClassLabel` column's labels are its names. If not, they are its numbers."""


def read_parquet(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    return _read(path, fields, advance, "Parquet", _parquet)


def read_arrow(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    return _read(path, fields, advance, "Arrow", _arrow)


def _parquet(file: IO[bytes]) -> _Table:
    """Reads Parquet a batch at a time, with no read-ahead, so that memory stays bounded."""
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=decoding.BLOCK, pre_buffer=False)

    def batches(columns: list[str]) -> Any:
        return table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)

    # Parquet's numbers stay the labels, as evaluation files in other formats have them.
    return _Table(table.schema_arrow, batches, names_classes=False)


def _arrow(file: IO[bytes]) -> _Table:
    """Reads Arrow's stream format, which `datasets` writes, and its file format."""
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        reader = ipc.open_stream(file)
        batches = iter(reader)
    else:
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    return _Table(reader.schema, lambda columns: batches, names_classes=True)


def _read(
    path: Path, fields: Fields, advance: Advance, kind: str, open_table: Callable[[IO[bytes]], _Table]
) -> Iterator[Document]:
    try:
        import pyarrow  # noqa: F401
    except ImportError:
        raise InputError(
            f"{path}: reading {kind} needs pyarrow. In gacc's folder, run: pip install '.[data]'"
        ) from None
    size = path.stat().st_size
    number = 0
    reported = 0
    try:
        with ExitStack() as stack:
            file = _seekable(path, stack)
            table = open_table(file)
            names = table.schema.names
            columns = [names[place] for place in fields.find(names, str(path))]
            classes = _classes(table, columns[-1]) if fields.has_label(columns) else []
            for batch in table.batches(list(dict.fromkeys(columns))):
                reached = max(min(file.tell(), size), reported)
                advance(reached - reported)
                reported = reached
                for scalars in zip(*(batch.column(name) for name in columns), strict=True):
                    row = _values(scalars, fields)
                    number += 1
                    yield fields.document(row, f"{path}, row {number}", classes, names=columns, storage="columns")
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


def _values(scalars: tuple[Any, ...], fields: Fields) -> list[Any]:
    if fields.reads_as_json():
        return [arrow_values.as_json(scalar.as_py(), scalar.type) for scalar in scalars]
    return [scalar.as_py() for scalar in scalars]


def _classes(table: _Table, column: str) -> list[str]:
    """The labels of a column of `ClassLabel`, or of lists of it, which `datasets` keeps in the schema."""
    metadata = table.schema.metadata or {}
    about = json.loads(metadata.get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    feature = features.get(column)
    if isinstance(feature, list) and feature:
        feature = feature[0]
    elif isinstance(feature, dict):
        feature = feature.get("feature", feature)
    if not isinstance(feature, dict):
        return []
    names = list(feature.get("names") or [])
    return names if table.names_classes else [str(number) for number in range(len(names))]


def _seekable(path: Path, stack: ExitStack) -> IO[bytes]:
    """Opens a file for seeking, since Parquet is read from its end. A compressed file is unpacked first."""
    content, raw = stack.enter_context(decoding.unpacked(path))
    if content is raw:
        return raw
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(content, copy)
    copy.seek(0)
    return copy
