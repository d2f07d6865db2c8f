"""What the readers share: documents, fields and limits."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gacc.launcher.errors import InputError

MAX_ROW_CHARACTERS = 64_000_000
MAX_NESTING = 200

Advance = Callable[[int], None]
"""A progress callback, told how many more of the source's bytes have been read."""

Storage = Literal["objects", "cells", "columns"]
"""How a source holds a row: as a JSON object, as cells of text, or in typed columns that are padded with nulls."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_TYPE_NAMES = {type(None): "null", list: "a list", dict: "an object", bool: "true or false", bytes: "bytes"}


class Label(NamedTuple):
    """A row's label as its source holds it. What it means depends on the task's objective."""

    value: Any
    is_cell: bool = False
    """Whether it is from a table or a folder's name, where numbers, lists and null are text too."""
    classes: Sequence[str] = ()
    """The names that its numbers stand for, if the source declares them."""


class Document(NamedTuple):
    parts: Iterable[str]
    """The document's text, in parts that may be cut anywhere."""
    label: Label | None
    where: str
    """The file and line, for messages."""
    pair: str | None = None
    """The row's second text."""
    record: Any = None
    """What a subclass of `Fields` made of a row that holds more than a text."""

    def texts(self) -> list["Document"]:
        """The document itself, then its second text, if it has one, as a document with no label."""
        return [self] if self.pair is None else [self, Document((self.pair,), None, self.where)]


@dataclass(frozen=True)
class Fields:
    """What to take from each row of a source. A reader calls `find` with a row's names, and then `document`."""

    text: str
    label: str | None = None
    pair: str | None = None
    encoding: str | None = None
    partition: str | None = None
    """The label that a folder such as `label=0` gives to a file with no such field."""
    ignored: tuple[str, ...] = ()
    """The folded names of fields to pass over."""

    def reads_as_json(self) -> bool:
        """Whether `document` wants the values of typed columns as JSON Lines would hold them."""
        return False

    def wanted(self) -> dict[str, str]:
        """The names of the fields to read, by the config key that sets each."""
        names = {"data.text_field": self.text, "data.pair_field": self.pair, "data.label_field": self.label}
        return {key: name for key, name in names.items() if name is not None}

    def main_names(self) -> Sequence[str]:
        """Names of fields, any one of which shows that a line is a header or a row."""
        return (self.text,)

    def has_main_name(self, names: Iterable[str]) -> bool:
        return not set(map(folded, self.main_names())).isdisjoint(map(folded, names))

    def find(self, names: Sequence[str], where: str) -> list[int]:
        """The places of the texts and the label among `names`."""
        wanted = self.wanted()
        if self.partition is not None and folded(str(self.label)) not in map(folded, names):
            del wanted["data.label_field"]
        return [_place(names, name, key, where) for key, name in wanted.items()]

    def has_label(self, found: Sequence[Any]) -> bool:
        """Whether the last of the fields that `find` gave is the label."""
        return self.label is not None and len(found) == len(self.wanted())

    def document(
        self, values: Sequence[Any], where: str, classes: Sequence[str] = (), *, names: Sequence[str], storage: Storage
    ) -> Document:
        """A document from the values at the places that `find` gave. With `classes`, the label indexes them."""
        text = _text(values[0], self.text, "data.text_field", where)
        if self.label is None:
            return Document((text,), None, where)
        pair = None if self.pair is None else _text(values[1], self.pair, "data.pair_field", where)
        if _is_blank(text) and _is_blank(pair):
            raise InputError(f"{where}: the row has a label and no text. Mend or remove it.")
        if self.has_label(values):
            label = Label(values[-1], is_cell=storage == "cells", classes=classes)
        else:
            label = Label(self.partition, is_cell=True, classes=classes)
        return Document((text,), label, where, pair)


def _is_blank(text: str | None) -> bool:
    return not text or text.isspace()


def _text(value: Any, field: str, key: str, where: str) -> str:
    if not isinstance(value, str):
        raise InputError(
            f"{where}: the field {field!r} holds {described(value)}, not text. Mend or remove the row, or set {key}."
        )
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_long(where)
    require_whole_characters(value, where)
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """A field's name in a form that ignores letter case, and takes spaces, hyphens and underscores as the same."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def require_whole_characters(text: str, where: str) -> None:
    if text.isascii():
        return
    if half := _SURROGATE.search(text):
        raise InputError(f"{where}: {half[0]!a} is half of a character. Mend or remove the row.")


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: a row of more than {MAX_ROW_CHARACTERS:,} characters. Look for a missing line end or closing "
        "quote. A longer document can be a plain text file."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: lists and objects nest more than {MAX_NESTING} deep. Remove the row.")


def _place(names: Sequence[str], name: str, key: str, where: str) -> int:
    places = [place for place, known in enumerate(names) if known == name]
    if not places:
        places = [place for place, known in enumerate(names) if folded(known) == folded(name)]
    if len(places) > 1:
        raise InputError(f"{where}: {len(places)} fields are called {name!r}. Rename all but one.")
    if not places:
        known = ", ".join(map(short, names[:20])) or "none"
        raise InputError(f"{where}: there is no field {name!r}. The fields are: {known}. Set {key}, or mend the row.")
    return places[0]


def described(value: Any) -> str:
    """A value, or its kind, for a message."""
    return _TYPE_NAMES.get(type(value), short(value))


def short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
