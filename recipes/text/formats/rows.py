"""What the readers share: documents, fields and limits."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from gacc.launcher.errors import InputError

MAX_ROW_CHARACTERS = 64_000_000
MAX_NESTING = 200
MAX_LABEL_CHARACTERS = 1000

Advance = Callable[[int], None]
"""A progress callback, told how many more of the source's bytes have been read."""

Kind = Literal["objects", "cells", "columns"]
"""How a source holds a row: as JSON has it, as text only, or typed, with null for all that only other rows have."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE = re.compile(r"-?\d+([.,]0+)?")
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+([eE][-+]?\d+)?|\d[eE]-\d+|inf|Infinity)|nan|NaN")
_NULL = re.compile(r"null|NULL|\\N|#N/A|<NA>|__HIVE_DEFAULT_PARTITION__")
_LIST = re.compile(r"""\[\s*([-\d'"].*)?\]|\{\s*['"].*\}""", re.DOTALL)
_KINDS = {type(None): "null", list: "a list", dict: "an object", bool: "true or false", bytes: "bytes"}


class Document(NamedTuple):
    parts: Iterable[str]
    """The document's text, in parts that may be cut anywhere."""
    label: str | None
    where: str
    """The file and line, for messages."""
    classes: Sequence[str] = ()
    """The labels in the order that the source declares, if it does."""
    record: Any = None
    """What a subclass of `Fields` made of a row that holds more than a text."""


class Fields(NamedTuple):
    """What to take from a source, and how."""

    text: str
    label: str | None = None
    encoding: str | None = None
    legacy: bool = False
    """Whether to read by version 1 of the rules, for a run that records none: see `run_assets.RULES`."""
    partition: str | None = None
    """The label that a folder such as `label=0` gives to a file with no such field."""

    def wanted(self) -> dict[str, str]:
        """The names of the fields to read, by the config key that sets each."""
        return {"data.text_field": self.text} | ({} if self.label is None else {"data.label_field": self.label})

    def marks(self) -> Sequence[str]:
        """Names of fields, any one of which shows that a line is a header or a row."""
        return (self.text,)

    def find(self, names: Sequence[str], where: str) -> list[int]:
        """The places of the text and the label among `names`."""
        wanted = self.wanted()
        if self.partition is not None and folded(str(self.label)) not in map(folded, names):
            del wanted["data.label_field"]
        return [_place(names, name, key, where) for key, name in wanted.items()]

    def typed(self, cell: str) -> Any:
        """A label from a table or a folder's name, as JSON would hold it, so that one rule serves every format."""
        if self.legacy or _WHOLE.fullmatch(cell):
            return cell
        if _NULL.fullmatch(cell):
            return None
        return float(cell.replace(",", ".")) if _FRACTION.fullmatch(cell) else [] if _LIST.fullmatch(cell) else cell

    def document(
        self, values: Sequence[Any], where: str, classes: Sequence[str] = (), *, names: Sequence[str], kind: Kind
    ) -> Document:
        """A document from the values at the places that `find` gave. With `classes`, the label indexes them."""
        if kind == "cells":
            values = [values[0], *map(self.typed, values[1:])]
        text = values[0]
        if not isinstance(text, str):
            raise InputError(
                f"{where}: the field {self.text!r} holds {_KINDS.get(type(text), short(text))}, not text. "
                "Mend or remove the row, or set data.text_field."
            )
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_long(where)
        require_whole_characters(text, where)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if self.label is None:
            return Document((text,), None, where)
        label = values[1] if len(values) > 1 else self.typed(str(self.partition))
        if classes:  # -1 marks a row with no label.
            label = classes[label] if isinstance(label, int) and 0 <= label < len(classes) else None
        return Document((text,), self.label_name(label, where), where, classes)

    def label_name(self, value: Any, where: str) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            return str(int(value))
        if isinstance(value, str) and 0 < len(name := value.strip()) <= MAX_LABEL_CHARACTERS:
            name = unicodedata.normalize("NFC", name)  # An accent may be saved as a character of its own.
            # Spreadsheets and data frames rewrite 1 as 1.0 and true as TRUE.
            if name.lower() in ("true", "false"):
                return name.lower()
            return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0+", name)) and name[-4:-3] != "," else name
        raise InputError(
            f"{where}: the field {self.label!r} holds {_KINDS.get(type(value), short(value))}, and a label is a "
            "name or a whole number. Mend or remove the row, or set data.label_field."
        )


def folded(name: str) -> str:
    """A field's name in a form that ignores letter case, and takes spaces, hyphens and underscores as the same."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def require_whole_characters(text: str, where: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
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
    places = places or [place for place, known in enumerate(names) if folded(known) == folded(name)]
    if len(places) > 1:
        raise InputError(f"{where}: {len(places)} fields are called {name!r}. Rename all but one.")
    if not places:
        known = ", ".join(map(short, names[:20])) or "none"
        raise InputError(f"{where}: there is no field {name!r}. The fields are: {known}. Set {key}, or mend the row.")
    return places[0]


def short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
