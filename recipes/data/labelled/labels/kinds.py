"""The kinds of label, one for each `task.objective` of a classifier."""

from typing import NamedTuple

from gacc.recipes.data.labelled.labels.lists import Lists, ListWriter
from gacc.recipes.data.labelled.labels.names import Names, NameWriter
from gacc.recipes.data.labelled.labels.numbers import Numbers, NumberWriter
from gacc.recipes.data.labelled.labels.targets import Targets


class LabelKind(NamedTuple):
    name: str
    """The value of `task.objective`. The run folder and the cache's digests hold it."""
    writer: type[NameWriter | NumberWriter]
    """Turns the labels of a source into numbers for the cache."""
    targets: type[Targets]
    """Reads those numbers back as the targets of a model."""


SINGLE_LABEL = LabelKind("single_label", NameWriter, Names)
MULTI_LABEL = LabelKind("multi_label", ListWriter, Lists)
REGRESSION = LabelKind("regression", NumberWriter, Numbers)
