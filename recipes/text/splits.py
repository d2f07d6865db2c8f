"""The splits of a data set's folder, known by the names that the Hugging Face hub gives their files."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}
_NAMED = {
    split: re.compile(rf"(?<![^-._ /\d])({words})(?![^-._ /\d])", re.IGNORECASE) for split, words in _WORDS.items()
}
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


def split_of(name: str) -> str | None:
    """`name` is a path inside the folder. Its outermost part that names a split decides."""
    found = [(match.start(), split) for split, pattern in _NAMED.items() if (match := pattern.search(name))]
    return min(found)[1] if found else "other" if _SHARD.search(name) else None


def chosen(splits: Mapping[Path, str | None], for_training: bool) -> str | None:
    """The one split to read. None unless the folder has `train` and another, and those are half of it or more.

    So a corpus in which a few files happen to have such words in their names is read whole.
    """
    named = [split for split in splits.values() if split]
    if not is_mixed(named) or 2 * len(named) < len(splits):
        return None
    return "train" if for_training else next((split for split in ("validation", "test") if split in named), None)


def is_mixed(splits: Collection[str | None]) -> bool:
    return "train" in splits and bool(set(splits) - {"train", None})
