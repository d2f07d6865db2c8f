"""The words that may come next on a command line. A command's flags are taken from its own `--help`."""

import contextlib
import importlib
import io
import itertools
import re
from collections.abc import Iterable

from gacc.launcher.commands.main import COMMANDS
from gacc.launcher.commands.shells import SCRIPTS
from gacc.launcher.config import completion
from gacc.launcher.config.latest import LATEST
from gacc.launcher.errors import Answered

_CONFIG_DIR = ("--config-dir", "-cd")


def candidates(before: list[str], word: str) -> list[str]:
    """The completions of `word`, after the arguments `before`. One that is not whole yet ends in `.`, `=` or `/`."""
    return sorted({each for each in _offered(before, word) if each.startswith(word)})


def _offered(before: list[str], word: str) -> Iterable[str]:
    words = _with_values_apart(before)
    pairs = list(itertools.pairwise(["", *words]))  # Each word after the one before it, which may be its flag.
    command = next((each for flag, each in pairs if each in COMMANDS and flag not in _CONFIG_DIR), None)
    previous = words[-1] if words else ""
    if previous in _CONFIG_DIR:
        return completion.paths(word, folders_only=True)
    if command is None:
        return ("--help", "--version") if word.startswith("-") else COMMANDS
    if word.startswith("-"):
        flag, has_value, value = word.partition("=")
        if not has_value:
            return _flags(command)
        return (f"{flag}={each}" for each in _offered([*before, flag], value))

    has_flags = any(each.startswith("-") and each not in _CONFIG_DIR for each in words)
    flags = _flags(command) if has_flags else {}  # Reading them imports the command, which takes time.
    if metavar := flags.get(previous):
        return _flag_values(metavar, word)

    positional = [each for flag, each in pairs if not (each.startswith("-") or flag in _CONFIG_DIR or flags.get(flag))]
    match command:
        case "completion":
            return SCRIPTS if previous == command else ()
        case "recipes":
            return ()
        case "export" if positional[-1] != command:
            return completion.paths(word, folders_only=True)
        case "runs" | "compare" | "export" | "generate" | "chat":
            return completion.runs(word)
    return completion.overrides(word, [each for flag, each in pairs if flag in _CONFIG_DIR])


def _with_values_apart(arguments: list[str]) -> list[str]:
    """The arguments, with `--flag=value` as two words."""
    words = []
    for argument in arguments:
        words += argument.split("=", 1) if argument.startswith("--") else [argument]
    return words


def _flag_values(metavar: str, word: str) -> Iterable[str]:
    if metavar.startswith("{"):
        return metavar.strip("{}").split(",")
    return itertools.chain([LATEST], completion.paths(word)) if metavar == "FILE" else ()


def _flags(command: str) -> dict[str, str]:
    """Each flag of a command, with what stands for its value in the help: `DIR`, `{a,b}`, or nothing."""
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(Answered, SystemExit):
        importlib.import_module(f"gacc.launcher.commands.{command}").main(["--help"])
    plain = re.sub(r"\x1b\[[\d;]*m", "", shown.getvalue())
    flags: dict[str, str] = {}
    for usage in re.findall(r"^  (-\S+(?: \S+)*)", plain, re.MULTILINE):
        parts = usage.replace(", ", " ").split()
        metavar = "" if parts[-1].startswith("-") else parts[-1]
        flags |= {part: metavar for part in parts if part.startswith("-")}
    return flags
