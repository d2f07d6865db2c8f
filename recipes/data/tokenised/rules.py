"""The tokens that stand around and between the documents of a source."""

from dataclasses import dataclass
from typing import Literal

from gacc.recipes.data.edition import Edition
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer

Style = Literal["masked", "causal", "labelled"]


@dataclass(frozen=True)
class Rules:
    """How documents become one stream of ids. The fields, in this order, are part of a digest in the cache."""

    opening: tuple[int, ...] = ()
    """The ids that start each document."""
    separator: tuple[int, ...] = ()
    """The ids that stand between two documents."""
    closes_last: bool = False
    """Whether the separator follows the last document too."""
    merges: bool = False
    """Whether a document whose text already starts or ends with those ids goes without a second copy."""
    literal: bool = False
    """Whether a special token typed in the text is only text."""
    by_line: bool = False
    """Whether each document ends with a line feed, for lack of a separator."""


def rules_for(tokenizer: Tokenizer, style: Style, is_made_here: bool, edition: Edition) -> Rules:
    """How documents become ids with this tokenizer.

    `is_made_here` says that gacc made it, so that no text was written with its special tokens in mind.
    """
    if style == "causal":
        return _causal_rules(tokenizer, edition)
    literal = tokenizer.splits_special or tokenizer.is_bytes or not edition.knows_special_tokens
    if style == "labelled":
        return Rules(literal=literal)
    return Rules(separator=_one_or_none(tokenizer.sep_id), literal=literal or is_made_here)


def _causal_rules(tokenizer: Tokenizer, edition: Edition) -> Rules:
    if not edition.knows_special_tokens:
        return Rules(separator=_one_or_none(tokenizer.eos_id), by_line=tokenizer.eos_id is None)
    opening, closing = tokenizer.document_frame
    _, after_a_text = tokenizer.frame
    return Rules(
        opening=tuple(opening),
        separator=tuple(closing),
        closes_last=bool(after_a_text),
        merges=True,
        literal=tokenizer.splits_special,
        by_line=not closing,
    )


def _one_or_none(id: int | None) -> tuple[int, ...]:
    return () if id is None else (id,)
