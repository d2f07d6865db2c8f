"""From `data.path` to packed sequences of token ids. Tasks use only `load_corpus`."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.text import wordpiece
from gacc.recipes.text.demo import demo_text
from gacc.recipes.text.reader import read_text

Tokens = NDArray[np.int32]

HOLD_OUT_ONE_IN = 20
MOST_HELD_OUT = 1024

# Runs of whole words: the tokenizer's memory use then does not depend on the length of a line.
_PASSAGE = re.compile(r"(?:\S+\s*){1,256}")


@dataclass(frozen=True)
class Corpus:
    train: Tokens
    """[sequences, length]: each row is [CLS], consecutive tokens and [SEP], with no padding."""
    eval: Tokens
    vocab_size: int
    mask_id: int
    ordinary_ids: range
    """The ids that stand for text."""

    def frequency_loss(self) -> float:
        """The held-out loss of guessing by training-token frequency, with add-one smoothing."""
        counts = np.bincount(self.train[:, 1:-1].ravel(), minlength=self.vocab_size) + 1
        return float(-np.log(counts / counts.sum())[self.eval[:, 1:-1]].mean())


def load_corpus(path: str | None, seq_len: int) -> Corpus:
    """Trains a tokenizer on the file, or on demo text for None. Every process gets the same result."""
    if seq_len < 3:
        raise InputError(f"data.seq_len={seq_len} leaves no room between [CLS] and [SEP]. Use 3 or more.")
    text = demo_text() if path is None else read_text(Path(path))
    passages = [" ".join(match[0].split()) for match in _PASSAGE.finditer(text)]
    tokenizer = wordpiece.train(passages)
    ids = np.concatenate([np.array(tokenizer.encode(passage).ids, np.int32) for passage in passages])
    if len(ids) < seq_len - 2:
        source = "The demo text" if path is None else f"data.path: {path}"
        shorter = f", or set data.seq_len={len(ids) + 2} or less" if len(ids) else ""
        raise InputError(
            f"{source} is too short: it has {len(ids):,} tokens, and one sequence of data.seq_len={seq_len} "
            f"needs {seq_len - 2:,}. Use a longer text{shorter}."
        )
    train, held_out = _split(_pack(ids, seq_len))
    size = tokenizer.get_vocab_size()
    return Corpus(train, held_out, size, wordpiece.MASK, range(len(wordpiece.SPECIAL), size))


def _pack(ids: Tokens, seq_len: int) -> Tokens:
    inner = seq_len - 2
    rows = np.empty((len(ids) // inner, seq_len), np.int32)
    rows[:, 0], rows[:, -1] = wordpiece.CLS, wordpiece.SEP
    rows[:, 1:-1] = ids[: len(rows) * inner].reshape(-1, inner)
    return rows


def _split(rows: Tokens) -> tuple[Tokens, Tokens]:
    """Holds out rows spread evenly over the text: at least one, unless there is only one."""
    count = min(max(len(rows) // HOLD_OUT_ONE_IN, 1), MOST_HELD_OUT, len(rows) - 1)
    held_out = [(i + 1) * len(rows) // count - 1 for i in range(count)]
    return np.delete(rows, held_out, axis=0), rows[held_out]
