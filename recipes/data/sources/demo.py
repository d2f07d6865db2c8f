"""Demo text that needs no download: the English documentation that comes with Python."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.errors import InputError

_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest", "urllib")
_DOCSTRING = re.compile(r'(?:^|:\n +)r?"""(.*?)"""', re.DOTALL | re.MULTILINE)
_NOT_PROSE = re.compile(r"[^A-Za-z ,.]")


def demo_text() -> str:
    """The prose of Python's documentation, with each sentence once, so that held-out text is not also training text."""
    paragraphs = (" ".join(part.split()) for text in _documents() for part in re.split(r"\n\s*\n", text))
    prose = dict.fromkeys(
        sentence for paragraph in filter(_is_prose, paragraphs) for sentence in re.split(r"(?<=\.) ", paragraph)
    )
    if not prose:
        raise InputError("This Python has no documentation to use as demo text. Set data.path to a text file.")
    return "\n".join(prose)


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
