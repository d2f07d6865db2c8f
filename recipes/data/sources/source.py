"""What the files, the dataset or the demo text behind one path give to a corpus."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol

from gacc.recipes.data.edition import FIRST, Edition
from gacc.recipes.data.formats.rows import Advance, Document, Fields

Split = Literal["train", "eval"]


class Source(Protocol):
    name: str
    """What messages call the source."""
    size: int
    """The source's size, in the units that `documents` reports its progress in."""
    digest: str
    """A digest of the content, and of how it is read."""

    def describe(self) -> dict[str, str]:
        """Lines for the summary: what is read, and what is left out."""

    def documents(self, advance: Advance) -> Iterator[Document]: ...


def reading_key(fields: Fields, edition: Edition) -> list[Any]:
    """The part of a source's digest that says how it is read. Later parts are left out while unset, so digests stay."""
    key: list[Any] = [fields.text, fields.label, fields.encoding, edition.number == FIRST.number, fields.partition]
    if fields.ignored:
        return [*key, fields.pair, fields.ignored]
    if fields.pair is not None:
        return [*key, fields.pair]
    return key
