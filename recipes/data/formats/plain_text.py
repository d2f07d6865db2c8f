"""Plain text: a file is one document."""

from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import decoding
from gacc.recipes.data.formats.rows import Advance, Document, Fields

_MAX_HELD = 1 << 20


def read(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    if fields.label is not None:
        raise InputError(
            f"{path} is read as plain text, which has no labels. Use rows with the fields {fields.text!r} and "
            f"{fields.label!r}, in a file that ends in .csv, .tsv, .jsonl or .parquet, or set data.format."
        )
    yield Document(_trimmed(decoding.texts(path, advance, fields.encoding)), None, str(path))


def _trimmed(texts: Iterator[str]) -> Iterator[str]:
    """No blank lines at the start, and exactly one line end at the end."""
    held = ""  # White space that is kept only if more text follows.
    started = False
    for block in texts:
        text = held + block
        if not started:
            text = _without_blank_first_lines(text)
        body = text.rstrip(" \t\n\x1a")
        held = text[len(body) :]
        if len(held) > _MAX_HELD:
            body = text
            held = ""
        if body:
            started = True
            yield body
    if started:
        yield "\n"


def _without_blank_first_lines(text: str) -> str:
    first_character = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, first_character) + 1 :]
