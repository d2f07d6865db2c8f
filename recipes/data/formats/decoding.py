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
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_FIRST_ESCAPE = 0xDC00
"""A byte that does not decode stands in the text as the character this far above it."""


def _escape_bad_byte(error: Any) -> tuple[str, int]:
    """A codec error handler that leaves a NUL and the bad byte in the text, where its line can be counted."""
    byte = error.object[error.start]
    return f"\0{chr(_FIRST_ESCAPE + byte)}", error.end


codecs.register_error("gacc.escape", _escape_bad_byte)


def compression(path: Path) -> str | None:
    """A file's compression, by its ending. gzip goes by its first bytes: downloads are often unpacked or renamed."""
    with path.open("rb") as raw:
        if raw.read(len(_GZIP)) == _GZIP:
            return "gzip"
    named: str | None = infer_compression(path.name)
    return None if named in ("gzip", "zip") else named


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
    detected = json.detect_encoding(start)
    if detected in ("utf-8-sig", "utf-16", "utf-32"):
        return detected
    if given:
        return given
    if start.count(0) <= max(len(start) // 32, 1):
        return "utf-8"
    # UTF-16 or UTF-32 with no mark. The library judges by one ASCII character, which the text need not begin with.
    guesses = [json.detect_encoding(start[at : at + 4]) for at in range(0, len(start), 4)]
    wide = [guess for guess in guesses if guess != "utf-8"]
    return statistics.mode(wide) if wide else "utf-8"


def texts(path: Path, advance: Advance, encoding: str | None = None) -> Generator[str, None, None]:
    """The file's text in blocks, with no byte-order mark and a line feed for each line end."""
    start = head(path)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}. Unpack it, or export it as UTF-8 text.")
    encoding = encoding_of(start, encoding)
    line = 1
    reported = 0
    with unpacked(path) as (content, raw):
        stream = io.TextIOWrapper(content, encoding, errors="gacc.escape")
        while True:
            with _explained(path, line):
                text = stream.read(BLOCK)
                if text.endswith("\0"):  # A bad byte may follow.
                    text += stream.read(1)
            if not text:
                return
            if "\0" in text:
                raise _not_text(path, line, text, encoding)
            line += text.count("\n")
            advance(raw.tell() - reported)
            reported = raw.tell()
            yield text


def _not_text(path: Path, line: int, text: str, encoding: str) -> InputError:
    """The error for the first NUL in a block that starts on `line`."""
    before, _, after = text.partition("\0")
    line += before.count("\n")
    byte = ord(after[0]) - _FIRST_ESCAPE if after else -1
    if byte in range(256):
        name = encoding.upper().removesuffix("-SIG")
        return InputError(f"{path}, line {line}: byte 0x{byte:02x} is not valid {name}. {_FIX}")
    return InputError(f"{path}, line {line}: a NUL character, so this is not text. Unpack it, or set data.encoding.")


def lines(path: Path, advance: Advance, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Numbered lines, without their ends."""
    number = 1
    unfinished: list[str] = []
    for text in texts(path, advance, encoding):
        first, *others = text.split("\n")
        unfinished.append(first)
        if sum(map(len, unfinished)) > rows.MAX_ROW_CHARACTERS:
            raise rows.too_long(f"{path}, line {number}")
        if not others:
            continue
        for line in ["".join(unfinished), *others[:-1]]:
            yield number, line.removeprefix(_BYTE_ORDER_MARK)  # Joined files have one at each seam.
            number += 1
        unfinished = others[-1:]
    last = "".join(unfinished).removeprefix(_BYTE_ORDER_MARK).removesuffix(_DOS_END_OF_FILE)
    if last:
        yield number, last


@contextmanager
def _explained(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path}, at or after line {line}: {error}. {_FIX}") from None
    except Exception as error:  # Each decompressor has its own classes.
        kind = compression(path)
        if kind is None:
            raise
        raise InputError(
            f"{path}, at or after line {line}: the {kind} data is cut short or damaged ({first_line(error)}). "
            "Copy the file again."
        ) from None
