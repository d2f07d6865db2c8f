"""Reads a JSON array one element at a time, with the decoder that reads JSON Lines, so both forms give the same rows.

`ijson` does not: it refuses the NaN that Python writes, and turns half a character into `?` without a word.
`json-stream` is six times slower, gives no line numbers, and cannot stop at a row that is too long.
"""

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
        self._texts = texts
        self._path = path
        self._decoder = decoder
        self._text = ""
        self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[str, Any, str]]:
        """Each element's place for messages, its value and its text."""
        self._expect("[")
        number = 0
        while self._peek() != "]":
            number += 1
            where = f"{self._path}, line {self._line}"
            if number > 1:
                where += f", row {number}"
            value, text = self._value(where)
            yield where, value, text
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
        held = self._text[self._at :]
        blocks = []
        for block in self._texts:
            blocks.append(block)
            if sum(map(len, blocks)) > len(held):
                break
        if not blocks:
            return False
        self._text = "".join([held, *blocks])
        self._at = 0
        return True

    def _peek(self) -> str:
        """The next character that is not a space. Empty at the file's end."""
        while True:
            if found := _CONTENT.search(self._text, self._at):
                self._move(found.start())
                return found[0]
            self._move(len(self._text))
            if not self._read_on():
                return ""

    def _expect(self, character: str) -> None:
        found = self._peek()
        if not found:
            raise self._broken("the array is never closed")
        if found != character:
            raise self._broken(f"expected {character!r}, found {found!r}")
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
                if is_cut and self._read_on():
                    continue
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
