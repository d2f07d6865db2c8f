"""What the files, the dataset or the demo text behind one path give to a corpus."""

from collections.abc import Iterator
from typing import Literal, Protocol

from gacc.recipes.data.formats.rows import Advance, Document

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
