"""Parquet, a few rows at a time however large its row groups are."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from gacc.launcher.errors import InputError
from gacc.recipes.hub import first_line
from gacc.recipes.text.formats import decoding
from gacc.recipes.text.formats.rows import Advance, Document, Fields

_BATCH_ROWS = 128


def read(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow. Run: pip install pyarrow") from None
    number, size = 0, path.stat().st_size
    try:
        with ExitStack() as stack:
            file = pq.ParquetFile(_seekable(path, stack), buffer_size=decoding.BLOCK, pre_buffer=False)
            names = file.schema_arrow.names
            columns = [names[place] for place in fields.find(names, str(path))]
            for batch in file.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys(columns)), use_threads=False):
                advance(size * batch.num_rows // file.metadata.num_rows)
                for values in zip(*(batch.column(name) for name in columns), strict=True):
                    row = [value.as_py() for value in values]
                    number += 1
                    yield fields.document(row, f"{path}, row {number}")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise InputError(f"{path}, row {number + 1}: byte 0x{byte:02x} is not valid UTF-8. Mend the row.") from None
    except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}, at or after row {number + 1}: cannot be read as Parquet ({first_line(error)}). "
            "Copy the file again, or give it the ending of its real format."
        ) from None


def _seekable(path: Path, stack: ExitStack) -> IO[bytes]:
    """Parquet is read from its end, so a gzipped file is unpacked first."""
    raw = stack.enter_context(path.open("rb"))
    if not raw.peek(2).startswith(decoding.GZIP):
        return raw
    unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(gzip.GzipFile(fileobj=raw), unpacked)
    unpacked.seek(0)
    return unpacked
