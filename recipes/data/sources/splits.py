"""The splits of a data set's folder, known by the words that the Hugging Face hub knows them by."""

import re
from collections.abc import Collection, Iterator

_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}
_ANY_WORD = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_NAMED = re.compile(rf"(?<![^-._ /\d])(?:{_ANY_WORD})(?![^-._ /\d])", re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


def splits_of(names: Collection[str]) -> dict[str, str]:
    """The split of each file that has one, by its path in the folder. Empty unless there is `train` and another.

    A word counts only beside a name that differs from this one in having `train` there, so `wiki.test.txt` is a
    split beside `wiki.train.txt`, and `the-turing-test.txt` is a book. Beside the hub's shards, any other
    file is `other`.
    """
    readings = {name: list(_readings(name)) for name in names}
    trains = {(before, after) for each in readings.values() for split, before, after in each if split == "train"}
    others = {
        name: (split, before)
        for name, each in readings.items()
        for split, before, after in each
        if split != "train" and not trains.isdisjoint([(before, after), (before, "")])
    }
    found = {name: split for name, (split, _) in others.items()}
    sharded = {
        before for name in names for split, before, _ in readings[name] if split == "train" and _SHARD.search(name)
    }
    places = sharded | {before for _, before in others.values()}
    for name, each in readings.items():
        if any(split == "train" and before in places for split, before, _ in each):
            found[name] = "train"
    found = dict.fromkeys(names if sharded else (), "other") | found
    return found if len(set(found.values())) > 1 else {}


def _readings(name: str) -> Iterator[tuple[str, str, str]]:
    """For each word of a split: the split, what stands before it, and the letters after it up to a shard's number."""
    for match in _NAMED.finditer(name):
        after = re.split(r"[./\d]", name[match.end() :], maxsplit=1)[0].strip("-_ ")
        yield str(match.lastgroup), name[: match.start()], after


def left_out(names: Collection[str], for_training: bool) -> tuple[str, list[str]]:
    """The split to read, and the files to leave out. Training keeps those that are of no split."""
    found = splits_of(names)
    if for_training:
        return "train", [name for name, split in found.items() if split != "train"]
    wanted = next((split for split in ("validation", "test") if split in found.values()), "")
    return wanted, [name for name in names if wanted and found.get(name) != wanted]
