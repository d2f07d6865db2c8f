"""Reads a JSON array of objects, one object at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import rows

_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_LONGEST_TOKEN = 16
"""An error this near the end of the text so far may be only a token that is cut in two."""


class Array:
    def __init__(self, texts: Iterator[str], path: Path, decoder: json.JSONDecoder) -> None:
        self._texts, self._path, self._decoder = texts, path, decoder
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[str, Any, str]]:
        """Each element's place for messages, its value and its text."""
        self._expect("[")
        number = 0
        while self._peek() != "]":
            number += 1
            where = f"{self._path}, line {self._line}" + (f", row {number}" if number > 1 else "")
            yield where, *self._value(where)
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")
        if self._peek():
            raise self._broken("more follows the array. Keep one array in a file, or one object on each line")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        """Reads more of the file, and returns False at its end.

        It doubles what is held, so that a long row is not parsed again for every block.
        """
        parts = [self._text[self._at :]]
        while sum(map(len, parts)) <= 2 * len(parts[0]) and (text := next(self._texts, None)) is not None:
            parts.append(text)
        if parts[1:]:
            self._text, self._at = "".join(parts), 0
        return bool(parts[1:])

    def _peek(self) -> str:
        """The next character that is not a space. Empty at the file's end."""
        while (found := _CONTENT.search(self._text, self._at)) is None:
            self._move(len(self._text))
            if not self._read_on():
                return ""
        self._move(found.start())
        return found[0]

    def _expect(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            raise self._broken(f"expected {mark!r}, found {found!r}" if found else "the array is never closed")
        self._at += 1

    def _value(self, where: str) -> tuple[Any, str]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise rows.too_deep(where) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if is_cut and len(self._text) - self._at > rows.MAX_ROW_CHARACTERS:
                    raise rows.too_long(where) from None
                if not (is_cut and self._read_on()):
                    self._move(error.pos)
                    raise self._broken(error.msg) from None
            except ValueError as error:  # A number with too many digits.
                raise self._broken(str(error)) from None
            else:
                text = self._text[self._at : end]
                self._move(end)
                return value, text

    def _broken(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: broken JSON ({cause}). Mend the file, or copy it again.")
