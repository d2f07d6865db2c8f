"""Labels that are numbers to predict."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats.rows import Label, short
from gacc.recipes.data.labelled.labels.targets import Targets, refusal
from gacc.recipes.data.tokenised.store import Store

LARGEST = 1e15
"""The largest label, in size. Sums of its square still fit in fp32."""

_PLAIN = re.compile(r"[-+]?(\d+(?P<separator>[.,])?\d*|(?P<bare>[.,])\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<group>[.,'\u2019\s])\d{3}((?P=group)\d{3})*((?!(?P=group))[.,]\d*)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}(?P<separator>[.,])\d{3}")
_LONGEST = 400
_OTHER_SEPARATOR = {".": ",", ",": "."}


class NumberWriter:
    """Stores each label as the bits of a float64.

    The separator in `1,234` or `1.234` may group thousands. It is taken for the decimal one if the source's other
    numbers agree, and a point also if they show nothing.
    """

    def __init__(self, field: str) -> None:
        self.field = field
        self._decimal_separators: set[str] = set()
        self._unclear: dict[str, tuple[str, str]] = {}
        """The first text, and its place, in which each separator could be of either kind."""

    def add(self, label: Label, where: str) -> int:
        value = None if label.classes and label.value == -1 else label.value
        number: Any = self._parsed(value, where) if isinstance(value, str) else value
        is_number = isinstance(number, int | float | Decimal) and not isinstance(number, bool)
        if not (is_number and abs(number) <= LARGEST):
            wanted = f"with task.objective=regression a label is a finite number, of at most {LARGEST:.0e} in size"
            raise refusal(where, self.field, value, wanted)
        return int(np.float64(float(number) + 0.0).view(np.int64))  # The sum makes -0.0 into 0.0.

    def _parsed(self, written: str, where: str) -> float:
        text = written.strip().replace("\u2212", "-")
        if len(text) > _LONGEST:
            return math.nan
        if either := _EITHER.fullmatch(text):
            self._unclear.setdefault(either["separator"], (text, where))
        elif plain := _PLAIN.fullmatch(text):
            self._decimal_separators.add(plain["separator"] or plain["bare"] or "")
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped["group"], "")
            self._decimal_separators |= {_OTHER_SEPARATOR.get(grouped["group"], ""), *re.findall("[.,]", text)}
        else:
            return math.nan
        return float(text.replace(",", "."))

    def finish(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        decimal = self._decimal_separators - {""}
        if not decimal:
            decimal = {"."}
        for separator, (text, where) in self._unclear.items():
            if decimal != {separator}:
                as_decimal = text.replace(separator, ".")
                as_thousands = text.replace(separator, "")
                raise InputError(
                    f"{where}: the field {self.field!r} holds {short(text)}, which may be {as_decimal} or "
                    f"{as_thousands}, and the other rows do not settle it. Save the numbers with a decimal "
                    "point and no mark between thousands."
                )
        return {}, ["numbers"]


class Numbers(Targets):
    @classmethod
    def outputs(cls, store: Store, source: str, field: str) -> list[str]:
        return [field]

    def of(self, row: int) -> float:
        return float(self.column.view(np.float64)[row])

    def values(self) -> NDArray[np.float64]:
        return np.concatenate([self.column[span.start : span.stop] for span in self.spans]).view(np.float64)

    def summary(self) -> str:
        values = self.values()
        return f"numbers from {values.min():g} to {values.max():g}, with a mean of {values.mean():g}"

    def suspects(self) -> Iterator[str]:
        values = self.column.view(np.float64)
        if values.min() == values.max():
            yield f"every row has the label {values[0]:g}"
        elif values[-1] > values[:-1].max() and math.isclose(values[-1], values[:-1].sum(), rel_tol=1e-3):
            yield f"the last row's label, {values[-1]:g}, is the sum of the others, as in a row of totals"

    def baseline(self, held_out: Self) -> str:
        errors = held_out.values() - self.values().mean()
        return f"guessing the mean gives eval_loss {np.square(errors).mean():.5g} and eval_mae {abs(errors).mean():.5g}"
