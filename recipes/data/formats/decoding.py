"""Decodes text files as editors and shells save them: any Unicode encoding and line end, compressed or not."""

import codecs
import io
import json
import statistics
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.recipes.data.formats import rows
from gacc.recipes.data.formats.rows import Advance

BLOCK = 1 << 20

_HEAD = 4096
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {b"PK\x03\x04": "a zip archive or an Office file", b"%PDF-": "a PDF"}
_FIX = "Set data.encoding to the file's, such as cp1252, or save it as UTF-8 text."
_BAD_BYTE = 0xDC00


def _mark(error: Any) -> tuple[str, int]:
    """A codec error handler that leaves a NUL and the bad byte in the text, where its line can be counted."""
    return f"\0{chr(_BAD_BYTE + error.object[error.start])}", error.end


codecs.register_error("gacc.mark", _mark)


def compression(path: Path) -> str | None:
    """A file's compression, by its ending. gzip goes by its first bytes: downloads are often unpacked or renamed."""
    with path.open("rb") as raw:
        is_gzip = raw.read(2) == _GZIP
    named: str | None = infer_compression(path.name)
    return "gzip" if is_gzip else None if named in ("gzip", "zip") else named


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file's content, and the file beneath it. Unlike `fsspec.open`, this takes no name for a URL or a pattern."""
    file = OpenFile(LocalFileSystem(), str(path.absolute()), compression=compression(path))
    with file as content:
        yield content, file.fobjects[0]


def head(path: Path) -> bytes:
    with _explained(path, 1), unpacked(path) as (content, _):
        return content.read(_HEAD)


def encoding_of(start: bytes, given: str | None = None) -> str:
    """The encoding of a file that begins with `start`. A byte-order mark wins over `given`."""
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    if given or start.count(0) <= max(len(start) // 32, 1):
        return given or "utf-8"
    # The library judges by one ASCII character, which the text need not begin with.
    quads = (start[at : at + 4] for at in range(0, len(start), 4))
    return statistics.mode([found for found in map(json.detect_encoding, quads) if found != "utf-8"] or ["utf-8"])


def texts(path: Path, advance: Advance, encoding: str | None = None) -> Generator[str, None, None]:
    """The file's text, cut anywhere, with no byte-order mark and a line feed for each line end."""
    start = head(path)
    for mark, kind in _NOT_TEXT.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {kind}. Unpack it, or export it as UTF-8 text.")
    encoding, line, done = encoding_of(start, encoding), 1, 0
    with unpacked(path) as (content, raw):
        stream = io.TextIOWrapper(content, encoding, errors="gacc.mark")
        while True:
            with _explained(path, line):
                text = stream.read(BLOCK)
                text += stream.read(1) if text.endswith("\0") else ""
            if not text:
                return
            if (nul := text.find("\0")) >= 0:
                where = f"{path}, line {line + text.count(chr(10), 0, nul)}"
                if 0 <= (byte := ord(text[nul + 1 : nul + 2] or "\0") - _BAD_BYTE) < 256:
                    name = encoding.upper().removesuffix("-SIG")
                    raise InputError(f"{where}: byte 0x{byte:02x} is not valid {name}. {_FIX}")
                raise InputError(f"{where}: a NUL character, so this is not text. Unpack it, or set data.encoding.")
            line += text.count("\n")
            advance(raw.tell() - done)
            done = raw.tell()
            yield text


def lines(path: Path, advance: Advance, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Numbered lines, without their ends."""
    number, length = 1, 0
    unfinished: list[str] = []
    for text in texts(path, advance, encoding):
        *whole, rest = text.split("\n")
        if length + len(whole[0] if whole else rest) > rows.MAX_ROW_CHARACTERS:
            raise rows.too_long(f"{path}, line {number}")
        if whole:
            whole[0] = "".join([*unfinished, whole[0]])
            unfinished, length = [], 0
        for line in whole:
            yield number, line.removeprefix("\ufeff")  # Joined files have a mark at each seam.
            number += 1
        unfinished.append(rest)
        length += len(rest)
    if last := "".join(unfinished).removeprefix("\ufeff").removesuffix("\x1a"):
        yield number, last


@contextmanager
def _explained(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path}, at or after line {line}: {error}. {_FIX}") from None
    except Exception as error:  # Each decompressor has its own classes.
        if (kind := compression(path)) is None:
            raise
        raise InputError(
            f"{path}, at or after line {line}: the {kind} data is cut short or damaged ({first_line(error)}). "
            "Copy the file again."
        ) from None
