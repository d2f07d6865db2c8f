"""Bytes to text, as editors and shells save it: any Unicode encoding and line end, gzipped or not."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.text.formats import rows
from gacc.recipes.text.formats.rows import Advance

BLOCK = 1 << 20
GZIP = b"\x1f\x8b"

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"%PDF-": "a PDF",
}
_FIX = "Save the file as UTF-8 text."


def blocks(path: Path, advance: Advance) -> Iterator[bytes]:
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP) else raw
        done = 0
        while block := stream.read(BLOCK):
            advance(raw.tell() - done)
            done = raw.tell()
            yield block


def texts(path: Path, advance: Advance) -> Iterator[str]:
    """The file's text, cut anywhere, with no byte-order mark and a line feed for each line end."""
    line, stream = 1, blocks(path, advance)
    try:
        block = next(stream, b"")
        encoding = _encoding(block, path)
        block = block.removeprefix("\ufeff".encode(encoding))
        decoder = codecs.getincrementaldecoder(encoding)()
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        while True:
            text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
            if (nul := text.find("\0")) >= 0:
                line += text.count("\n", 0, nul)
                raise InputError(f"{path}, line {line}: a NUL character, so this is not text. {_FIX}")
            line += text.count("\n")
            yield text
            if not block:
                return
            block = next(stream, b"")
    except UnicodeDecodeError as error:
        line += line_ends.decode(error.object[: error.start].decode(encoding), final=True).count("\n")
        raise InputError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding.upper()} "
            f"({error.reason}). {_FIX}"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path}, at or after line {line}: the gzip data is cut short or damaged ({error}). Copy the file again."
        ) from None


def lines(path: Path, advance: Advance) -> Iterator[tuple[int, str]]:
    """Numbered lines, without their ends."""
    number, length = 1, 0
    unfinished: list[str] = []
    for text in texts(path, advance):
        *whole, rest = text.split("\n")
        if length + len(whole[0] if whole else rest) > rows.MOST_ROW_CHARACTERS:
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


def _encoding(head: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for mark, kind in _NOT_TEXT.items():
        if head.startswith(mark):
            raise InputError(f"{path} is {kind}. Unpack it or export it as UTF-8 text; only gzip is read as it is.")
    # With no mark, UTF-16 shows as zero bytes on one side only: the high halves of ASCII characters.
    head = head[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 32, 8 * min(even, odd), 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
