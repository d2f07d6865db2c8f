"""Reads a text file as editors and shells save it."""

import codecs
import re
from pathlib import Path

from gacc.launcher.errors import InputError

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_FIX = "Save the file as plain UTF-8 text, not compressed."


def read_text(path: Path) -> str:
    try:
        raw = path.expanduser().read_bytes()
    except (OSError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "No such home folder"
        raise InputError(
            f"data.path: cannot read {path}: {cause}. Give the path of a text file, or null for demo text."
        ) from None
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _last_line(raw[: error.start].decode(encoding))
        raise InputError(
            f"data.path: {path}, line {line}: byte 0x{raw[error.start]:02x} is not valid {encoding.upper()} "
            f"({error.reason}). {_FIX}"
        ) from None
    if "\0" in text:
        line = _last_line(text.partition("\0")[0])
        raise InputError(f"data.path: {path}, line {line}: a NUL character, so this is not text. {_FIX}")
    if not text or text.isspace():
        raise InputError(f"data.path: {path} is empty. Give a file with text in it, or null for demo text.")
    return text


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as zero bytes on one side only: the high halves of ASCII characters.
    head = raw[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 32, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _last_line(text: str) -> int:
    return 1 + len(re.findall(r"\r\n?|\n", text))
