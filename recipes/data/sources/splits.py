"""The splits of a data set's folder, known by the words that the Hugging Face hub knows them by."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}
_ANY_WORD = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_NAMED = re.compile(rf"(?<![^-._ /\d])(?:{_ANY_WORD})(?![^-._ /\d])", re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


class _Word(NamedTuple):
    """The word of a split in a file's name."""

    name: str
    split: str
    before: str
    after: str
    """The letters that follow it, up to a shard's number or the ending."""


def splits_of(names: Collection[str]) -> dict[str, str]:
    """The split of each file that has one, by its path in the folder. Empty unless there is `train` and another.

    A word counts only beside a name that differs from this one in having `train` there, so `wiki.test.txt` is a
    split beside `wiki.train.txt`, and `the-turing-test.txt` is a book. Beside the hub's shards, any other
    file is `other`.
    """
    words = [word for name in names for word in _words(name)]
    train_words = [word for word in words if word.split == "train"]
    train_surroundings = {(word.before, word.after) for word in train_words}
    other_words = {}
    for word in words:
        has_train_twin = (word.before, word.after) in train_surroundings or (word.before, "") in train_surroundings
        if word.split != "train" and has_train_twin:
            other_words[word.name] = word
    shard_prefixes = {word.before for word in train_words if _SHARD.search(word.name)}
    prefixes = shard_prefixes | {word.before for word in other_words.values()}

    found = dict.fromkeys(names, "other") if shard_prefixes else {}
    found |= {name: word.split for name, word in other_words.items()}
    found |= {word.name: "train" for word in train_words if word.before in prefixes}
    return found if len(set(found.values())) > 1 else {}


def _words(name: str) -> Iterator[_Word]:
    for match in _NAMED.finditer(name):
        after = re.split(r"[./\d]", name[match.end() :], maxsplit=1)[0].strip("-_ ")
        yield _Word(name, str(match.lastgroup), name[: match.start()], after)


def left_out(names: Collection[str], for_training: bool) -> tuple[str, list[str]]:
    """The split to read, and the files to leave out. Training keeps those that are of no split."""
    found = splits_of(names)
    if for_training:
        return "train", [name for name, split in found.items() if split != "train"]
    for wanted in "validation", "test":
        if wanted in found.values():
            return wanted, [name for name in names if found.get(name) != wanted]
    return "", []
