"""Labels that are names or whole numbers, one for each row."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats.rows import Label
from gacc.recipes.data.labelled.labels.targets import Targets, refusal
from gacc.recipes.data.tokenised.store import LabelFacts, Store

MAX_LABELS = 100_000
MAX_LABEL_CHARACTERS = 1000
FOR_LISTS = "For several labels in a row, set task.objective=multi_label."
FOR_NUMBERS = "To predict a number, set task.objective=regression."

_WHOLE = re.compile(r"-?\d+([.,]0+)?")
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+([eE][-+]?\d+)?|\d[eE]-\d+|inf|Infinity)|nan|NaN")
_NULL = re.compile(r"null|NULL|\\N|#N/A|<NA>|__HIVE_DEFAULT_PARTITION__")
_LIST = re.compile(r"""\[\s*([-\d'"].*)?\]|\{\s*['"].*\}""", re.DOTALL)


def typed(cell: str) -> Any:
    """A label from a table or a folder's name, as JSON would hold it, so that one rule serves every format."""
    if _WHOLE.fullmatch(cell):
        return cell
    if _NULL.fullmatch(cell):
        return None
    if _FRACTION.fullmatch(cell):
        return float(cell.replace(",", "."))
    if _LIST.fullmatch(cell):
        return []  # Only its type matters, for the refusal.
    return cell


def name_of(value: Any, where: str, field: str, classes: Sequence[str] = ()) -> str:
    """The one spelling of a label. With `classes`, the value indexes them."""
    if classes and not isinstance(value, list):  # -1 marks a row with no label.
        value = classes[value] if isinstance(value, int) and 0 <= value < len(classes) else None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, str) and 0 < len(value.strip()) <= MAX_LABEL_CHARACTERS:
        return _one_spelling(value.strip())
    hint = FOR_NUMBERS if isinstance(value, float) and math.isfinite(value) else ""
    raise refusal(where, field, value, "a label is a name or a whole number", hint)


def _one_spelling(name: str) -> str:
    """Spreadsheets and data frames rewrite 1 as 1.0 and true as TRUE."""
    name = unicodedata.normalize("NFC", name)  # An accent may be saved as a character of its own.
    if name.lower() in ("true", "false"):
        return name.lower()
    whole = re.fullmatch(r"(-?\d+)[.,]0+", name)
    may_be_thousands = name.endswith(",000")
    return whole[1] if whole and not may_be_thousands else name


def in_order(names: Iterable[str]) -> list[str]:
    names = sorted(names)
    return sorted(names, key=int) if all(name.removeprefix("-").isdecimal() for name in names) else names


class NameWriter:
    """Numbers the names in the order of their first appearance."""

    def __init__(self, field: str) -> None:
        self.field = field
        self._labels: dict[str, LabelFacts] = {}
        self._classes: Sequence[str] = ()

    def add(self, label: Label, where: str) -> int:
        value = typed(label.value) if label.is_cell else label.value
        if isinstance(value, list):
            raise refusal(where, self.field, value, "a label is a name or a whole number", FOR_LISTS)
        if not self._classes:
            self._classes = label.classes
        return self._number(name_of(value, where, self.field, label.classes), where)

    def _number(self, name: str, where: str) -> int:
        if name not in self._labels and len(self._labels) == MAX_LABELS:
            raise InputError(f"{where}: more than {MAX_LABELS:,} different labels. Check data.label_field.")
        facts = self._labels.setdefault(name, {"number": len(self._labels), "rows": 0, "first": where})
        facts["rows"] += 1
        return facts["number"]

    def finish(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        return {"labels": self._labels, "classes": list(self._classes)}, list(self._labels)


class Names(Targets):
    """Each row's index into `names`."""

    def __init__(self, store: Store, spans: Sequence[range], names: list[str], train: Store) -> None:
        super().__init__(store, spans, names, train)
        places = {name: index for index, name in enumerate(names)}
        found = self._found()
        for name, first in found.items():
            if name not in places:
                raise InputError(
                    f"{first}: the label {name!r} is not one that this run trains on: "
                    f"{', '.join(names[:20])}. Mend or remove those rows."
                )
        self._indices = np.array([places[name] for name in found], np.int64)
        """The index of each label, by its number in the store."""

    def _found(self) -> dict[str, str]:
        """The store's labels in the order of their numbers, each with the place where it first appears."""
        return {name: facts["first"] for name, facts in self.store.labels.items()}

    @classmethod
    def outputs(cls, store: Store, source: str, field: str) -> list[str]:
        if len(store.labels) < 2:
            raise InputError(
                f"{source}: every row has the label {next(iter(store.labels))!r}. Classifying needs two or more: "
                "check data.label_field."
            )
        return cls._declared_first(store, source, field)

    @staticmethod
    def _declared_first(store: Store, source: str, field: str) -> list[str]:
        declared = [name_of(name, source, field) for name in store.classes]
        return list(dict.fromkeys(declared + in_order(store.labels)))

    def of(self, row: int) -> Any:
        return int(self._indices[self.column[row]])

    def within(self, span: range) -> NDArray[np.int64]:
        """The indices of the labels of consecutive rows."""
        return self._indices[self.column[span.start : span.stop]]

    def counts(self) -> NDArray[np.int64]:
        counts = np.zeros(len(self.names), np.int64)
        for span in self.spans:
            counts += np.bincount(self.within(span), minlength=len(counts))
        return counts

    def summary(self) -> str:
        more = f" and {len(self.names) - 10:,} more" if len(self.names) > 10 else ""
        return ", ".join(self.names[:10]) + more

    def baseline(self, held_out: Self) -> str:
        seen = self.counts()
        asked = held_out.counts()
        loss = -(asked * np.log((seen + 1) / (seen + 1).sum())).sum() / asked.sum()
        accuracy = asked[seen.argmax()] / asked.sum()
        return f"guessing by label frequency gives eval_loss {loss:.4f} and accuracy {accuracy:.4f}"

    def suspects(self) -> Iterator[str]:
        """A warning for each label that is spelt almost like another, or that only one row has.

        A typing slip or a row of totals would otherwise become a class unnoticed.
        """
        spellings: dict[str, str] = {}
        for name, facts in self.store.labels.items():
            plain = re.sub(r"[\s.]+$", "", unicodedata.normalize("NFKC", name).casefold())
            first = spellings.setdefault(plain, name)
            if first != name:
                yield f"{facts['first']}: the label {name!r} is another class than {first!r}"
            elif facts["rows"] == 1:
                yield f"{facts['first']}: no other row has the label {name!r}"
