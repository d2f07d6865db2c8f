"""Joins two texts' ids into one row, as the tokenizer itself would."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from gacc.launcher.errors import InputError
from gacc.recipes.data.text.samples import Tokens
from gacc.recipes.data.tokenizers.tokenizer import Ids, Tokenizer


class _Piece(NamedTuple):
    text: int | None
    """0 or 1 where that text stands, and None for special tokens."""
    ids: list[int]
    type_id: int


class PairTemplate:
    """A tokenizer's special tokens and token types for a pair, in rows of at most `seq_len`."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        sample = tokenizer.backend.encode("a", "a")
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        self._pieces = []
        for (text, type_id), group in groupby(tokens, lambda token: token[:2]):
            special_ids = [id for _, _, id in group] if text is None else []
            self._pieces.append(_Piece(text, special_ids, type_id))
        if sorted(piece.text for piece in self._pieces if piece.text is not None) != [0, 1]:
            raise InputError(
                "data.pair_field is set, and the tokenizer has no template for two texts. Name another in "
                "data.tokenizer."
            )
        self.special_ids = [id for piece in self._pieces for id in piece.ids]
        self.types = 1 + max(piece.type_id for piece in self._pieces)
        self._room = seq_len - len(self.special_ids)
        if self._room < 2:
            raise InputError(
                f"data.seq_len={seq_len} leaves no room for two texts beside the tokenizer's "
                f"{len(self.special_ids)} special tokens. Use {len(self.special_ids) + 2} or more."
            )

    def join(self, first: Ids, second: Ids) -> tuple[Tokens, Tokens]:
        """A row's ids and token types."""
        first_length, second_length = longest_first(len(first), len(second), self._room)
        texts = first[:first_length], second[:second_length]
        parts = [np.asarray(piece.ids if piece.text is None else texts[piece.text], np.int64) for piece in self._pieces]
        types = np.repeat([piece.type_id for piece in self._pieces], list(map(len, parts)))
        return np.concatenate(parts), types


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps. The longer is cut first, and keeps the odd token if both are."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
