"""Turning overrides as people type them into Hydra's grammar."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from gacc.launcher.config import keys, limits
from gacc.launcher.config.source import escape
from gacc.launcher.errors import InputError

_OVERRIDE = re.compile(r"(?P<key>(?:\+{1,2}|~)?[\w$][\w$./@-]*)(?:=(?P<value>.*))?", re.DOTALL | re.ASCII)
_SWEEP = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag)\(.*\)")
_OWN_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.job.chdir")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def to_hydra_syntax(override: str, sweep: bool) -> str:
    """Quotes a value that Hydra would refuse or misread, such as a path with `=` or brackets in it."""
    match = _OVERRIDE.fullmatch(override)
    if match is None or (match["value"] is None and not override.startswith("~")):
        raise InputError(f"Cannot read {override!r}. An override is key=value, as in train.steps=100.")
    limits.check_override(override)
    key = key_of(override)
    value = match["value"]
    if key in _OWN_FOLDERS:
        raise InputError(f"{key} has no effect, since gacc makes the run folder. Set run.dir.")
    if value is None:
        return override

    if _parses(override):
        if not _would_be_misread(key, value):
            return override
    elif _is_meant_as_syntax(key, value):
        raise InputError(f"Cannot read {override!r}. Write a list as key=[a,b] and a mapping as key={{a:1}}.")
    choices = re.split(r",(?![^{]*})", value) if sweep else [value]
    return f"{match['key']}={','.join(map(_literal, choices))}"


def _would_be_misread(key: str, value: str) -> bool:
    """Whether a value that Hydra can parse is plain text, which it might take for a number, a list or the like."""
    if key == "slurm.setup" and value.startswith("["):  # This key takes text, or a list of it.
        return False
    is_quoted = len(value) > 1 and value[0] in "'\"" and value[-1] == value[0]
    if is_quoted or _SWEEP.fullmatch(value):
        return False
    return _takes_text(key) or value.startswith("~/")


def _is_meant_as_syntax(key: str, value: str) -> bool:
    """Whether a value that Hydra cannot parse is a faulty list, mapping or sweep, and not a text or a path."""
    if _takes_text(key) or "/" in value:
        return False
    return value.startswith(("[", "{")) or _SWEEP.fullmatch(value) is not None


def _takes_text(key: str) -> bool:
    parts = key.split(".")
    in_a_collection = ".".join([*parts[:-2], keys.ANY_NAME, parts[-1]])
    return key in _text_keys() or in_a_collection in _text_keys()


def swept(overrides: Iterable[str], key: str) -> list[str]:
    """The texts that a sweep's overrides list for a key."""
    parsed = OverridesParser.create().parse_overrides([line for line in overrides if key_of(line) == key])
    values: list[object] = []
    for override in parsed:
        if override.is_choice_sweep():
            values += override.sweep_iterator()
    return [value.text if isinstance(value, QuotedString) else str(value) for value in values]


def with_values(overrides: Sequence[str], key: str, values: Mapping[str, str]) -> list[str]:
    """`overrides` with the old texts of `key` replaced as in `values`. A sweep keeps its other choices."""
    literals = {old: quote(escape(new)) for old, new in values.items()}
    lines = list(overrides)
    index = max((index for index, line in enumerate(lines) if key_of(line) == key), default=len(lines))
    choices = list(literals.values())
    if texts := swept(lines[index : index + 1], key):
        typed = OverridesParser.create().parse_override(lines[index]).sweep_string_iterator()
        choices = [literals.get(text, as_typed) for text, as_typed in zip(texts, typed, strict=True)]
    lines[index : index + 1] = [f"{key}={','.join(choices)}"]
    return lines


def quote(text: str) -> str:
    return QuotedString(text=text, quote=Quote.single).with_quotes()


def _literal(text: str) -> str:
    if text == "null":
        return text
    return quote(os.path.expanduser(text) if text.startswith("~/") else text)  # noqa: PTH111


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except (HydraException, ValueError):
        return False
    return True


@cache
def _text_keys() -> frozenset[str]:
    return frozenset(name for name, _, field in keys.walk() if keys.is_text(field))
