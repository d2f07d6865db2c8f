"""Demo text that needs no download: the English documentation that comes with Python."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.formats.rows import Advance, Document

_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest", "urllib")
_DOCSTRING = re.compile(r'(?:^|:\n +)r?"""(.*?)"""', re.DOTALL | re.MULTILINE)
_NOT_PROSE = re.compile(r"[^A-Za-z ,.]")


class Demo:
    """The source of a run that names none."""

    name = "The demo text"

    def __init__(self) -> None:
        self._text = demo_text()
        self.size = len(self._text)
        self.digest = cache.digest(self._text)

    def describe(self) -> dict[str, str]:
        return {}

    def documents(self, advance: Advance) -> Iterator[Document]:
        advance(self.size)
        yield Document((self._text,), None, self.name)


def demo_text() -> str:
    """The prose of Python's documentation, with each sentence once, so that held-out text is not also training text."""
    sentences = []
    for paragraph in _paragraphs():
        if _is_prose(paragraph):
            sentences += re.split(r"(?<=\.) ", paragraph)
    if not sentences:
        raise InputError("This Python has no documentation to use as demo text. Set data.path to a text file.")
    return "\n".join(dict.fromkeys(sentences))


def _paragraphs() -> Iterator[str]:
    for text in _documents():
        for paragraph in re.split(r"\n\s*\n", text):
            yield " ".join(paragraph.split())


def _documents() -> Iterator[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:  # Minimal installations leave it out.
        pass
    else:
        yield from (topics[name] for name in sorted(topics))
    # Sources are searched, not imported, which has side effects, nor parsed, which takes seconds.
    library = Path(sysconfig.get_path("stdlib"))
    for folder in (library, *(library / name for name in _PACKAGES)):
        for source in sorted(folder.glob("*.py")):
            yield from _DOCSTRING.findall(source.read_text(encoding="utf-8", errors="replace"))


def _is_prose(paragraph: str) -> bool:
    """Whether a paragraph is prose, and not code, a table or an underlined heading."""
    return paragraph.count(" ") >= 4 and len(_NOT_PROSE.findall(paragraph)) < 0.1 * len(paragraph)
