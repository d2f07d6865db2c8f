"""Reading another trainer's keys, so that those which nothing read can be named."""

import contextlib
import math
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.launcher.importing.dropped import SPEED_OR_BOOKKEEPING, SWITCHES

_TRUTH = {"true": True, "false": False, "1": True, "0": False}


class Settings:
    """A file's keys, or those of one section. A key with an empty value counts as left out."""

    def __init__(self, tree: Mapping[Any, Any], path: Path, prefix: str = "") -> None:
        self.path = path
        self.prefix = prefix
        self.defaults: Mapping[str, Any] = {}
        """The trainer's values for the keys that are left out."""
        self.spelling: Mapping[str, str] = {}
        """The trainer's own names for keys of `TrainingArguments`."""
        self._values = {str(key): value for key, value in tree.items() if value not in (None, "", [], {})}
        self._read: set[str] = set()
        self._sections: list[Settings] = []

    def __contains__(self, key: str) -> bool:
        return self._spelled(key) in self._values

    def _spelled(self, key: str) -> str:
        return self.spelling.get(key, key)

    def name(self, key: str) -> str:
        """The key as the file has it, with its section."""
        return self.prefix + self._spelled(key)

    def get(self, key: str) -> Any:
        self._read.add(self._spelled(key))
        return self._values.get(self._spelled(key), self.defaults.get(key))

    def skip(self, *keys: str) -> None:
        """Passes over keys that have no effect beside the others."""
        self._read.update(map(self._spelled, keys))

    def number(self, key: str, least: float = 0) -> float | None:
        value = self.get(key)
        if value is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            if not isinstance(value, bool) and least <= number < math.inf:
                return int(number) if number.is_integer() and number < 2**53 else number
        raise self.invalid(key, f"a number >= {least}")

    def count(self, key: str, least: int = 1) -> int | None:
        number = self.number(key, least)
        if isinstance(number, float):
            raise self.invalid(key, f"a whole number >= {least}")
        return number

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value is not None and str(value).lower() not in _TRUTH:
            raise self.invalid(key, "true or false")
        return _TRUTH.get(str(value).lower(), False)

    def is_on(self, key: str) -> bool:
        """Whether a key that may also name a mode is anything but false."""
        return str(self.get(key)).lower() not in ("none", "false", "0")

    def text(self, key: str) -> str | None:
        value = self.get(key)
        if isinstance(value, list | dict):
            raise self.invalid(key, "text")
        return None if value is None else str(value).strip()

    def names(self, key: str) -> list[str]:
        """A list, or text with commas."""
        value = self.get(key) or []
        items = value if isinstance(value, list) else str(value).split(",")
        return [str(item).strip() for item in items if item is not None and str(item).strip()]

    def mapping(self, key: str) -> dict[str, Any]:
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self.invalid(key, "`key: value` lines")
        return value

    def section(self, key: str) -> "Settings":
        return self.adopt(Settings(self.mapping(key), self.path, f"{self.name(key)}."))

    def sections(self, key: str) -> "list[Settings]":
        """The entries of a list of mappings."""
        entries = self.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self.invalid(key, "a list of `key: value` entries")
        prefixes = (f"{self.name(key)}[{index}]." for index in range(len(entries)))
        return [self.adopt(Settings(entry, self.path, prefix)) for entry, prefix in zip(entries, prefixes, strict=True)]

    def adopt(self, section: "Settings") -> "Settings":
        """Counts the unread keys of `section` with these."""
        self._sections.append(section)
        return section

    def invalid(self, key: str, valid: str) -> InputError:
        return InputError(f"{self.path}: {self.name(key)} cannot be {reprlib.repr(self.get(key))}. Valid: {valid}.")

    def unread(self) -> Iterator[str]:
        """The keys that nothing has read, and that may change the run."""
        for key, value in sorted(self._values.items()):
            is_off = key in SWITCHES and str(value).lower() in ("false", "0", "0.0")
            if key not in self._read and key not in SPEED_OR_BOOKKEEPING and not is_off:
                yield self.prefix + key
        for section in self._sections:
            yield from section.unread()
