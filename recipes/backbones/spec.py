"""What an objective and a corpus ask of a model."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from gacc.recipes.data.corpus import Style
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.hub.source import Pretrained

log = logging.getLogger(__name__)


class Workload(NamedTuple):
    """What the FLOPs of a token depend on."""

    length: int
    """The length of the sequence that the mean token is in."""
    predicted: float
    """The share of the tokens that reach the head."""


@dataclass(frozen=True)
class Classes:
    """The outputs of a classifier's head."""

    names: list[str]
    problem_type: str
    """The kind of label, as `transformers` calls it."""
    pad_id: int | None = None
    """The id that rows are padded with."""

    def settings(self) -> dict[str, Any]:
        """The keys of a `transformers` config that describe the head."""
        return {
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: index for index, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }

    def fit(self, known: list[str]) -> bool:
        """Whether a head that was trained for the labels `known` serves for these."""
        if self.problem_type == "regression":
            return len(known) == 1
        return known == self.names

    def are_stored_in(self, source: Pretrained) -> bool:
        """Whether `model.pretrained` has a classifier for these labels. Warns if it has one for others."""
        known = source.labels(self.names)
        if not known:
            return False
        if self.fit(known):
            return True
        log.warning(
            "model.pretrained=%s has a classifier for the labels %s, and the rows have %s. "
            "Its scores mean nothing until it is trained on these.",
            source.name,
            ", ".join(known[:10]),
            ", ".join(self.names[:10]),
        )
        return False


@dataclass(frozen=True)
class ModelSpec:
    """All that a backbone needs to know of the data to build its model."""

    style: Style
    """The kind of head: causal, masked or labelled."""
    seq_len: int
    vocab_size: int
    tokenizer: Tokenizer | None
    """None in the outline for `gacc plan`, which reads no text."""
    classes: Classes | None = None
    packed: bool = False
    """Whether a batch is to be one row of sequences that do not see each other."""
    ragged: bool = False
    """Whether sequences have any lengths. If the model cannot take them packed, they are padded."""
    shares_prefixes: bool = False
    """Whether packed sequences are to share their first tokens. If the model cannot, each has its own."""
    keeps_towers: bool = False
    """Whether the parts that read images or sound stay in the model."""
