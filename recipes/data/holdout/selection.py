"""Choosing what to hold out of a source that has copies, and keeping every copy of that out of training.

The choice is among the distinct documents, and is known by their keys, so it applies to a mix's other sources too.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gacc.launcher.data import order
from gacc.recipes.data import cache
from gacc.recipes.data.holdout.copies import Documents, Places
from gacc.recipes.data.holdout.spliced import Spans, Splice, as_spans, gaps
from gacc.recipes.data.text.samples import MAX_HELD_OUT, ChainedRanges, hold_out

Marks = dict[int, set[tuple[int, int]]]
"""For the key of each document that is held out, which spans of it are, counted from its start."""

_WHOLE = (0, 2**62)
_FEWEST_DOCUMENTS = 8
"""Text is held out by whole documents only if the longest would fit in it this many times."""


class Choice(NamedTuple):
    """What one source holds out."""

    marks: Marks
    spans: Spans
    """The rows to evaluate on, or the tokens."""
    starts: range = range(0)
    """For tokens, where each sequence starts in the stream that the spans make."""


NOTHING = Choice({}, as_spans([]))


class Cut(NamedTuple):
    """What one source does not train on."""

    documents: Places
    """The documents, or rows, that are taken out whole."""
    removed: Spans
    """The tokens of those documents."""
    holes: Spans
    """The tokens of other documents, which no training sequence may predict."""

    @property
    def digest(self) -> str:
        return cache.digest(self.documents.tolist(), self.holes.tolist())


def choose_rows(documents: Documents) -> Choice:
    """A share of the distinct rows, each with its copies. A row that is most of the source stays in training."""
    places = [span.start for span in hold_out(documents.distinct, jitter=True)["eval"]]
    chosen = documents.keys[documents.firsts(np.array(places, np.int64))].tolist()
    keys, sizes = np.unique(documents.keys[documents.find(chosen)], return_counts=True)
    marks: Marks = {}
    total = 0
    for size, key in sorted(zip(sizes.tolist(), keys.tolist(), strict=True)):
        total += size
        if 2 * size > len(documents) or (marks and total > MAX_HELD_OUT):
            break
        marks[key] = {_WHOLE}
    return Choice(marks, _each_row(documents.find(marks)))


def choose_text(documents: Documents, step: int, lead: int) -> Choice:
    """A share of the text without its repeats, for sequences that read `lead` tokens and predict the next `step`."""
    distinct = Splice(gaps(documents.spans(documents.repeats), documents.tokens))
    windows = [span.start * step for span in hold_out(max(len(distinct) - lead, 0) // step)["eval"]]
    if not windows:
        return NOTHING
    if len(documents.repeats) and _longest(documents) * _FEWEST_DOCUMENTS <= len(distinct):
        return _whole_documents(documents, len(windows) * step + lead, step, lead)
    width = step + lead
    predicted = np.concatenate([distinct.in_source(start + lead, start + width) for start in windows])
    read = np.concatenate([distinct.in_source(start, start + width) for start in windows])
    return Choice(_marks(documents, predicted), read, range(0, len(windows) * width, width))


def joined(choices: Iterable[Choice]) -> Marks:
    marks: Marks = {}
    for choice in choices:
        for key, spans in choice.marks.items():
            marks.setdefault(key, set()).update(spans)
    return marks


def cut(documents: Documents, own: Choice, marks: Marks, shortest_kept: int) -> Cut | None:
    """What `marks` take out of a source. None if that is only its `own` choice, which has no copies anywhere.

    A document of fewer than `shortest_kept` tokens goes whole, since its rest would fill no sequence.
    """
    found = documents.find(marks)
    keys = documents.keys[found].tolist()
    if not len(documents.repeats) and all(marks[key] == own.marks.get(key) for key in keys):
        return None
    whole, holes = [], []
    for document, key, (start, stop) in zip(found.tolist(), keys, documents.spans(found).tolist(), strict=True):
        if _WHOLE in marks[key] or stop - start < shortest_kept:
            whole.append(document)
        else:
            holes += [(start + low, min(start + high, stop)) for low, high in sorted(marks[key]) if start + low < stop]
    taken = np.array(whole, np.int64)
    return Cut(taken, documents.spans(taken), as_spans(holes))


def training_rows(cut: Cut, rows: int) -> list[range]:
    return as_ranges(gaps(_each_row(cut.documents), rows))


def training_text(cut: Cut, tokens: int, step: int, lead: int, stride: int) -> tuple[Splice, ChainedRanges]:
    """The stream that is left to train on, and where its sequences start."""
    splice = Splice(gaps(cut.removed, tokens))
    between = gaps(splice.in_stream(cut.holes), len(splice)).tolist()
    starts = [range(max(start - lead, 0), stop - step - lead + 1, stride) for start, stop in between]
    return splice, ChainedRanges(starts)


def as_ranges(spans: Spans) -> list[range]:
    return [range(start, stop) for start, stop in spans.tolist()]


def _each_row(rows: Places) -> Spans:
    return np.stack([rows, rows + 1], axis=1)


def _longest(documents: Documents) -> int:
    return int(np.diff(documents.starts, append=documents.tokens).max())


def _whole_documents(documents: Documents, tokens: int, step: int, lead: int) -> Choice:
    """Distinct documents, drawn in a fixed order until they have this many `tokens`."""
    draws = np.arange(min(documents.distinct, tokens), dtype=np.uint64)
    places, _ = order.at(0, range(documents.distinct), True, draws)
    drawn = documents.firsts(np.asarray(places, np.int64))
    enough = np.searchsorted(np.cumsum(np.diff(documents.spans(drawn))), tokens) + 1
    chosen = np.sort(drawn[:enough])
    spans = documents.spans(chosen)
    starts = range(0, len(Splice(spans)) - step - lead + 1, step)[:MAX_HELD_OUT]
    return Choice({key: {_WHOLE} for key in documents.keys[chosen].tolist()}, spans, starts)


def _marks(documents: Documents, spans: Spans) -> Marks:
    marks: Marks = {}
    for start, stop in spans.tolist():
        first = np.searchsorted(documents.starts, start, "right") - 1
        within = np.arange(first, np.searchsorted(documents.starts, stop))
        for key, (begin, end) in zip(documents.keys[within].tolist(), documents.spans(within).tolist(), strict=True):
            marks.setdefault(key, set()).add((max(start, begin) - begin, min(stop, end) - begin))
    return marks
