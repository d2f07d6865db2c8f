"""Choosing what to hold out of a source that has copies, and keeping every copy of that out of training.

It selects among the distinct documents, and knows them by their keys, so that it applies to a mix's other sources too.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gacc.launcher.data import order
from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.holdout.copies import Documents, Places
from gacc.recipes.data.holdout.ranges import MAX_HELD_OUT, ChainedRanges, Size, hold_out
from gacc.recipes.data.holdout.spliced import Spans, Splice, as_spans, gaps

SpansByKey = dict[int, set[tuple[int, int]]]
"""For the key of each document that is held out, which spans of it are, counted from its start."""

_WHOLE = (0, 2**62)
_FEWEST_DOCUMENTS = 8
"""Text is held out by whole documents only if the longest would fit in it this many times."""


class HeldOut(NamedTuple):
    """What one source holds out."""

    by_key: SpansByKey
    spans: Spans
    """The rows to evaluate on, or the tokens."""
    starts: range = range(0)
    """For tokens, where each sequence starts in the stream that the spans make."""


NOTHING = HeldOut({}, as_spans([]))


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


def select_rows(documents: Documents, size: Size) -> HeldOut:
    """A share of the distinct rows, each with its copies. A row that is most of the source stays in training."""
    if size.asked is None:
        keys = _within_limits(documents, _spread_keys(documents, size))
    elif len(documents.repeats):
        keys = _keys_up_to(documents, size)
    else:
        keys = _spread_keys(documents, size)
    return HeldOut({key: {_WHOLE} for key in keys}, _each_row(documents.find(keys)))


def _spread_keys(documents: Documents, size: Size) -> list[int]:
    spans = hold_out(documents.distinct, jitter=True, count=size.count(documents.distinct))["eval"]
    places = np.array([span.start for span in spans], np.int64)
    keys: list[int] = documents.keys[documents.distinct_at(places)].tolist()
    return keys


def _within_limits(documents: Documents, chosen: list[int]) -> list[int]:
    """Those of the `chosen` keys that have the fewest copies, up to `MAX_HELD_OUT` rows."""
    keys, counts = np.unique(documents.keys[documents.find(chosen)], return_counts=True)
    kept: list[int] = []
    total = 0
    for copies, key in sorted(zip(counts.tolist(), keys.tolist(), strict=True)):
        total += copies
        if 2 * copies > len(documents) or (kept and total > MAX_HELD_OUT):
            break
        kept.append(key)
    return kept


def _keys_up_to(documents: Documents, size: Size) -> list[int]:
    """Keys whose rows, copies included, come as near to `size` as they can. Hashes are in a random order already."""
    wanted = size.count(len(documents))
    keys, counts = np.unique(documents.keys, return_counts=True)
    kept = []
    total = 0
    for key, copies in zip(keys.tolist(), counts.tolist(), strict=True):
        if total + copies <= wanted:
            kept.append(key)
            total += copies
    if 2 * total < wanted:
        raise InputError(
            f"data.holdout={size.asked} asks for {wanted:,} row(s) of {size.source}. A row is held out with its "
            f"duplicates, so only {total:,} fit in that. Change it, or give data.eval_path."
        )
    return kept


def select_text(documents: Documents, step: int, lead: int, size: Size) -> HeldOut:
    """A share of the text without its repeats, for sequences that read `lead` tokens and predict the next `step`."""
    distinct = Splice(gaps(documents.spans(documents.repeats), documents.tokens))
    sequences = max(len(distinct) - lead, 0) // step
    count = size.count(sequences, "distinct sequences" if len(documents.repeats) else "sequences")
    windows = [span.start * step for span in hold_out(sequences, count=count)["eval"]]
    if not windows:
        return NOTHING
    if len(documents.repeats) and _longest(documents) * _FEWEST_DOCUMENTS <= len(distinct):
        most = MAX_HELD_OUT if size.asked is None else count
        return _whole_documents(documents, count * step + lead, step, lead, most)
    width = step + lead
    predicted = np.concatenate([distinct.in_source(start + lead, start + width) for start in windows])
    read = np.concatenate([distinct.in_source(start, start + width) for start in windows])
    return HeldOut(_by_key(documents, predicted), read, range(0, len(windows) * width, width))


def joined(selections: Iterable[HeldOut]) -> SpansByKey:
    by_key: SpansByKey = {}
    for selection in selections:
        for key, spans in selection.by_key.items():
            by_key.setdefault(key, set()).update(spans)
    return by_key


def cut(documents: Documents, own: HeldOut, by_key: SpansByKey, shortest_kept: int) -> Cut | None:
    """What `by_key` takes out of a source. None if that is only its `own` selection, which has no copies anywhere.

    A document of fewer than `shortest_kept` tokens goes whole, since its rest would fill no sequence.
    """
    found = documents.find(by_key)
    keys = documents.keys[found].tolist()
    if not len(documents.repeats) and all(by_key[key] == own.by_key.get(key) for key in keys):
        return None
    whole = []
    holes = []
    for document, key, (start, stop) in zip(found.tolist(), keys, documents.spans(found).tolist(), strict=True):
        if _WHOLE in by_key[key] or stop - start < shortest_kept:
            whole.append(document)
            continue
        for low, high in sorted(by_key[key]):
            if start + low < stop:
                holes.append((start + low, min(start + high, stop)))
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


def _whole_documents(documents: Documents, tokens: int, step: int, lead: int, most: int) -> HeldOut:
    """Distinct documents, drawn in a fixed order until they have this many `tokens`, as up to `most` sequences."""
    draws = np.arange(min(documents.distinct, tokens), dtype=np.uint64)
    places, _ = order.at(0, range(documents.distinct), True, draws)
    drawn = documents.distinct_at(np.asarray(places, np.int64))
    lengths = np.diff(documents.spans(drawn))
    enough = np.searchsorted(np.cumsum(lengths), tokens) + 1
    chosen = np.sort(drawn[:enough])
    spans = documents.spans(chosen)
    starts = range(0, len(Splice(spans)) - step - lead + 1, step)[:most]
    return HeldOut({key: {_WHOLE} for key in documents.keys[chosen].tolist()}, spans, starts)


def _by_key(documents: Documents, spans: Spans) -> SpansByKey:
    """Spans of a source's tokens, as spans of the documents that they lie in."""
    by_key: SpansByKey = {}
    for start, stop in spans.tolist():
        first = np.searchsorted(documents.starts, start, "right") - 1
        within = np.arange(first, np.searchsorted(documents.starts, stop))
        for key, (begin, end) in zip(documents.keys[within].tolist(), documents.spans(within).tolist(), strict=True):
            by_key.setdefault(key, set()).add((max(start, begin) - begin, min(stop, end) - begin))
    return by_key
