"""All that a run reads: `data.path` and `data.eval_path`, or those of each source of `data.mix`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.edition import CURRENT, Edition
from gacc.recipes.data.formats import tokens
from gacc.recipes.data.formats.rows import Advance, Document
from gacc.recipes.data.sources.paths import Finder
from gacc.recipes.data.sources.section import FieldsOf, Section
from gacc.recipes.data.sources.source import Source
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.settings import Data, named_paths, sections, trained_sources

_KEYS_FOR_ONE_KIND = {"token_dtype": "tokens", "text_field": "text", "encoding": "text"}


class Inputs:
    """A path is opened only when its source is first asked for."""

    def __init__(self, data: Data, fields_of: FieldsOf, edition: Edition) -> None:
        self._data = data
        self.main = Section(data, None, fields_of, edition)
        self.mix = {name: Section(data, name, fields_of, edition) for name in sorted(data.mix or ())}
        self._sections = [self.main, *self.mix.values()]

    def training_text(self) -> Source:
        """What a tokenizer is trained on."""
        if not self.mix:
            return self.main.source("train")
        return _Joined([self.mix[name].source("train") for name in trained_sources(self._data)])

    def token_files(self) -> list[TokenFiles]:
        return [source for source in _sources(self._sections) if isinstance(source, TokenFiles)]

    def check_kinds(self) -> None:
        """Refuses keys that are for a kind of file, text or tokens, which none of the paths names."""
        self._check_kinds("data", _sources(self._sections))
        for section in self.mix.values():
            self._check_kinds(section.key, _sources([section]))

    def _check_kinds(self, key: str, sources: list[Source]) -> None:
        keys = sections(self._data)[key]
        kinds = {"tokens" if isinstance(source, TokenFiles) else "text" for source in sources}
        for name, kind in _KEYS_FOR_ONE_KIND.items():
            is_set = getattr(keys, name) not in (None, Data.model_fields[name].default)
            if is_set and kind not in kinds:
                raise InputError(f"{key}.{name} is for files of {kind}, and no path names any. Leave it out.")

    def describe(self) -> dict[str, str]:
        """The summary's lines on each source, under titles such as `read` and `web eval left out`."""
        lines = {}
        for section in self._sections:
            for split in section.own_splits():
                prefix = "" if section.name is None else f"{section.name} "
                if split == "eval":
                    prefix += "eval "
                for title, line in section.source(split).describe().items():
                    lines[prefix + title] = line
        return lines


def _sources(sections: Sequence[Section]) -> list[Source]:
    return [section.source(split) for section in sections for split in section.own_splits()]


class _Joined:
    """Several sources, one after another."""

    name = "data.mix"

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.size = sum(source.size for source in sources)
        self.digest = cache.digest([source.digest for source in sources])

    def describe(self) -> dict[str, str]:
        return {}

    def documents(self, advance: Advance) -> Iterator[Document]:
        for source in self._sources:
            yield from source.documents(advance)


def is_quick_to_read(data: Data, most_bytes: int) -> bool:
    """Whether all the data is in files on this machine: token files, and at most this much text."""
    files: set[Path] = set()
    try:
        for path in named_paths(data):
            files.update(Finder(CURRENT).find(path, "data").files)
        text = [file for file in files if not tokens.is_token_file(file, data.token_dtype is not None)]
        return bool(files) and sum(file.stat().st_size for file in text) <= most_bytes
    except (InputError, OSError):
        return False
