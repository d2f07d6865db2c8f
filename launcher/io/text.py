"""Numbers and untrusted strings as short, safe text."""

import math
import re
from collections.abc import Mapping

# C0 and C1 controls but the line feed, and the marks that break lines or reorder the text around them.
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str, encoding: str = "utf-8") -> str:
    """Spells out control characters, and those that `encoding` lacks, as backslash escapes."""
    text = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def first_line(error: Exception) -> str:
    """The start of a library's error, to quote in a sentence."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def one_line(text: object) -> str:
    """Printable text for a table's cell, with its line feeds spelled out too."""
    return printable(str(text)).replace("\n", "\\n")


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "non-finite"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e4 else f"{value:.3g}"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole:02}" if hours else f"{minutes}:{whole:02}"


def bar(share: float, width: int, encoding: str) -> str:
    done, left = "━─" if encoding.lower().startswith("utf") else "#-"
    return (done * int(share * width)).ljust(width, left)


def scores(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def divisors(number: int, multiples_of: int = 1) -> str:
    """The divisors of a number, for a message."""
    return ", ".join(str(n) for n in range(multiples_of, min(number, 65536) + 1, multiples_of) if number % n == 0)


def set_to_divisor(key: str, number: int, proviso: str = "") -> str:
    """The advice to give `key` a value that divides `number`."""
    return f"set {key}=1" if number == 1 else f"set {key} to one of {divisors(number)}{proviso}"
