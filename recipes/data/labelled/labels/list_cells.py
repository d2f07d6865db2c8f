"""Reads a list of labels that was saved as text: by JSON, Python, NumPy or a database, or with separators."""

import ast
import json
import re
from typing import Any

from gacc.recipes.data.labelled.labels.names import typed

SEPARATORS = ",;|"

_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
_ITEM = re.compile(rf"""\s*(?:(?P<quoted>{_QUOTED})\s*,?|(?P<bare>[^\s,'"()\[\]{{}}][^,"\[\]{{}}]*+)(?:,|$))""")
_NUMPY_SCALAR = re.compile(rf"\bnp\.\w+\(({_QUOTED}|[^()]*)\)")
_NUMBER_OR_TRUTH = re.compile(r"-?\d+(\.\d*)?|True|False|nan|\.\.\.")


def is_bracketed(text: str) -> bool:
    """Whether a text is meant as a list in brackets. A label such as `(b) fraud` is not."""
    if text == "set()" or text.startswith("["):
        return True
    return text[:1] in _BRACKETS and text.endswith(_BRACKETS[text[0]])


def bracketed(text: str) -> list[Any] | None:
    """The items of a list in brackets. None if it is broken."""
    if text == "set()":
        return []
    if text[-1] != _BRACKETS[text[0]]:
        return None
    inner = _NUMPY_SCALAR.sub(r"\1", text[1:-1]).strip()
    items = []
    at = 0
    while at < len(inner):
        item = _ITEM.match(inner, at)
        if item is None:
            return None
        try:
            if item["quoted"]:
                items.append(_unquoted(item["quoted"]))
            elif item["bare"].startswith((":", "...")):  # An object, or a list that was cut short.
                return None
            else:
                items += _bare(item["bare"])
        except (SyntaxError, ValueError):
            return None
        at = item.end()
    return None if "..." in items else items  # NumPy leaves out the middle of a long array.


def separated(text: str) -> list[Any]:
    """The items of a text with no brackets."""
    items = []
    for part in re.split(f"[{SEPARATORS}]", text):
        items += _bare(part)
    return items


def _unquoted(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return ast.literal_eval(text)


def _bare(text: str) -> list[Any]:
    """An item with no quotes. Spaces separate numbers, and are otherwise part of a name."""
    words = text.split()
    if all(map(_NUMBER_OR_TRUTH.fullmatch, words)):
        return [typed(re.sub(r"(?<=\d)\.$", "", word)) for word in words]
    return [typed(text.strip())]
