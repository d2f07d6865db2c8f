"""Labels that are lists: of a row's classes, or of a 0 or a 1 for every class."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats.rows import Label, short
from gacc.recipes.data.labelled.labels import list_cells
from gacc.recipes.data.labelled.labels.names import FOR_NUMBERS, Names, NameWriter, name_of, typed
from gacc.recipes.data.labelled.labels.targets import refusal
from gacc.recipes.data.tokenised.store import LISTS, Store

_ON = {"1", "true"}
_OFF = {"0", "false"}
_WANTED = 'with task.objective=multi_label a label is a list, such as ["a", "b"], or [] for none'


class ListWriter(NameWriter):
    """Stores all the rows' labels as one array, and gives each row the place where its own begin.

    Some spellings have two meanings, so it notes where each first appears, and judges them by the whole source.
    """

    def __init__(self, field: str) -> None:
        super().__init__(field)
        self._numbers = array("i")
        self._first: dict[str, str] = {}
        """The first place of each spelling: a separator, `brackets`, `empty`, `vector` or `several`."""
        self._widths: dict[int, str] = {}
        """The first place of each length of a list of only 0 and 1, with 0 for any other list."""

    def add(self, label: Label, where: str) -> int:
        if not self._classes:
            self._classes = label.classes
        items = self._items(label.value, where)
        names = [name_of(item, where, self.field, label.classes) for item in items]
        may_be_vector = not label.classes and set(names) <= _ON | _OFF
        repeats = len(set(names)) < len(names)
        if label.classes and repeats and set(items) <= {0, 1}:
            raise InputError(
                f"{where}: the field {self.field!r} holds {short(items)}, which looks like a 0 or a 1 for every label, "
                "and its ClassLabel says that each number is a label. Cast the column to plain numbers."
            )
        self._widths.setdefault(len(names) if may_be_vector else 0, where)
        if may_be_vector and repeats:
            self._first.setdefault("vector", where)
        if len(names) > 1:
            self._first.setdefault("several", where)
        start = len(self._numbers)
        stored = names if may_be_vector else sorted(set(names))
        self._numbers.extend(self._number(name, where) for name in stored)
        return start

    def _items(self, value: Any, where: str) -> list[Any]:
        if isinstance(value, str):
            value = self._parsed(value.strip(), where)
        if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            return [value]
        if not isinstance(value, list):
            raise refusal(where, self.field, value, _WANTED, FOR_NUMBERS if isinstance(value, float) else "")
        return value

    def _parsed(self, text: str, where: str) -> Any:
        if list_cells.is_bracketed(text):
            self._first.setdefault("brackets", where)
            items = list_cells.bracketed(text)
            return text if items is None else items
        if not text:
            self._first.setdefault("empty", where)
        for separator in list_cells.SEPARATORS:
            if separator in text:
                self._first.setdefault(separator, where)
        return None if typed(text) is None else list_cells.separated(text)

    def finish(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        self._require_one_spelling()
        (folder / LISTS).write_bytes(self._numbers)
        facts, digested = super().finish(folder)
        width, *other_widths = self._widths
        are_vectors = width > 1 and not other_widths
        facts |= {"width": width if are_vectors else None, "first": self._first, "start": self._widths[width]}
        return facts, [*digested, hashlib.sha256(self._numbers).hexdigest()]

    def _require_one_spelling(self) -> None:
        first = self._first
        separators = [separator for separator in list_cells.SEPARATORS if separator in first]
        if len(separators) > 1:
            one, other = separators[:2]
            raise InputError(
                f"{first[one]} has {one!r} in the field {self.field!r}, and {first[other]} has "
                f"{other!r}, so it is unclear which separates labels. Use one of them, or write lists such as "
                '["a, b", "c"].'
            )
        if "empty" in first and "brackets" in first:
            raise InputError(
                f"{first['empty']}: the field {self.field!r} is empty, where other rows have a list in brackets. "
                "Write [] for a row with no labels, or remove the row."
            )
        width, *other_widths = self._widths
        if "vector" in first and other_widths:
            raise InputError(
                f"{first['vector']} has a 0 or a 1 for every label, and the lists of {self._widths[width]} and "
                f"{self._widths[other_widths[0]]} differ in length or kind. Give all rows as many 0s and 1s, or give "
                "each only its own labels."
            )


class Lists(Names):
    """Each row's indices into `names`. In a vector of 0s and 1s, the labels are named by their places."""

    def __init__(self, store: Store, spans: Sequence[range], names: list[str], train: Store) -> None:
        self._width: int | None = train.facts["width"]
        """The length of the vectors, if the training rows have those."""
        first_vector = store.facts["first"].get("vector")
        if self._width is None and first_vector:
            raise InputError(
                f"{first_vector} has a 0 or a 1 for every label, and the training rows list only their own labels. "
                "Save both in one way."
            )
        if self._width not in (None, store.facts["width"]):
            raise InputError(
                f"{store.facts['start']}: the training rows have a 0 or a 1 for each of {self._width} labels, and "
                "these rows do not. Save both in one way."
            )
        self._is_on = np.array([name in _ON for name in store.labels])
        super().__init__(store, spans, names, train)

    def _found(self) -> dict[str, str]:
        if self._width is None:
            return super()._found()
        return dict.fromkeys(map(str, range(self._width)), self.store.facts["start"])

    @classmethod
    def outputs(cls, store: Store, source: str, field: str) -> list[str]:
        if not store.labels:
            raise InputError(f"{source}: no row has a label in the field {short(field)}. Check data.label_field.")
        width = store.facts["width"]
        return list(map(str, range(width))) if width else cls._declared_first(store, source, field)

    def of(self, row: int) -> NDArray[np.int64]:
        return self.within(range(row, row + 1))

    def within(self, span: range) -> NDArray[np.int64]:
        starts = self.column
        stop = starts[span.stop] if span.stop < len(starts) else None
        numbers = self.store.lists[starts[span.start] : stop]
        if self._width is not None:
            numbers = np.flatnonzero(self._is_on[numbers]) % self._width
        return self._indices[numbers]

    def summary(self) -> str:
        vectors = ", by their places in lists of 0 and 1" if self._width else ""
        return f"{super().summary()}{vectors}; a row has {self.counts().sum() / len(self):.2f} on average"

    def baseline(self, held_out: Self) -> str:
        chance = (self.counts() + 1) / (len(self) + 2)
        share = held_out.counts() / len(held_out)
        loss = -(share * np.log(chance) + (1 - share) * np.log1p(-chance)).mean()
        return f"guessing by label frequency gives eval_loss {loss:.4f}"

    def suspects(self) -> Iterator[str]:
        if "several" not in self.store.facts["first"]:
            yield f"no row has more than one label; one of {' '.join(list_cells.SEPARATORS)} separates them"
        if self._width is None:
            yield from super().suspects()
