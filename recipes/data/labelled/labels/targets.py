"""What the kinds of label share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats.rows import described
from gacc.recipes.data.tokenised.store import Store
from gacc.recipes.data.tokenised.tokenising import SECOND_TEXT

FIX = "Mend or remove the row, or set data.label_field."


class Targets(ABC):
    """The labels of some rows of a store, as a model with the outputs `names` is to predict them."""

    def __init__(self, store: Store, spans: Sequence[range], names: list[str], train: Store) -> None:
        """`train` is the store of the training rows, which decides how others are read."""
        self.store = store
        self.spans = spans
        self.names = names

    @classmethod
    @abstractmethod
    def outputs(cls, store: Store, source: str, field: str) -> list[str]:
        """The names of the outputs that a model needs for these training rows."""

    @abstractmethod
    def of(self, row: int) -> Any: ...

    @abstractmethod
    def summary(self) -> str:
        """What the labels are, for the summary."""

    @abstractmethod
    def baseline(self, held_out: Self) -> str:
        """What a model that knows these labels and reads no text scores on `held_out`."""

    def suspects(self) -> Iterator[str]:
        """A warning for each thing that looks like a mistake."""
        return iter(())

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    @property
    def column(self) -> NDArray[np.int64]:
        """The number that the store has for each row's label."""
        return self.store.rows[:: texts_in_a_row(self.store), 1]


def texts_in_a_row(store: Store) -> int:
    return 2 if store.rows[-1, 1] == SECOND_TEXT else 1


def refusal(where: str, field: str, value: Any, wanted: str, hint: str = "") -> InputError:
    return InputError(f"{where}: the field {field!r} holds {described(value)}, and {wanted}. {FIX} {hint}".rstrip())
