"""What `gacc generate` and `gacc chat` share: their flags, loading the model, and showing its text as it comes."""

import argparse
import math
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from gacc.launcher.cluster import machine
from gacc.launcher.commands import chosen_weights
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.plugins import make_importable, restore_modules
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded
from gacc.launcher.io.progress import phase
from gacc.launcher.io.streams import echo, echo_stderr
from gacc.launcher.io.text import printable
from gacc.launcher.report.jsonl import strict_json

if TYPE_CHECKING:
    from gacc.launcher.task.writing import Written
    from gacc.launcher.training.writer import Writer

NumberT = TypeVar("NumberT", int, float)

MOST_NEW_TOKENS = 131_072
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
"""How a tokenizer decodes a character whose last bytes are yet to come."""


def parser(command: str, description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        f"gacc {command}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    chosen_weights.add_arguments(made)
    add = made.add_argument
    add("--system", type=text, metavar="TEXT", help="a system message, for a chat model")
    add(
        "--max-new-tokens",
        type=_number(int, lambda count: 1 <= count <= MOST_NEW_TOKENS, f"a whole number from 1 to {MOST_NEW_TOKENS}"),
        default=256,
        metavar="N",
        help="the most tokens in a text (default: 256)",
    )
    add(
        "--temperature",
        type=_number(float, lambda value: 0 <= value < math.inf, "a number of 0 or more"),
        default=0.0,
        metavar="T",
        help="sample at this temperature (default: 0, which is greedy)",
    )
    add(
        "--top-p",
        type=_number(float, lambda share: 0 < share <= 1, "a number above 0, and at most 1"),
        metavar="P",
        help="sample from the likeliest tokens that have this share of the probability",
    )
    add(
        "--seed",
        type=_number(int, lambda seed: 0 <= seed < 2**63, "a whole number from 0 to 2^63 - 1"),
        metavar="N",
        help="makes sampling repeat",
    )
    add("--json", action="store_true", help='print {"prompt": ..., "text": ...} a line')
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes the first GPU, if there is one")
    add("--config-dir", "-cd", type=expanded, metavar="DIR", help="where the task's module is")
    return made


def _number(kind: type[NumberT], is_valid: Callable[[NumberT], bool], valid: str) -> Callable[[str], NumberT]:
    def parse(word: str) -> NumberT:
        try:
            value = kind(word)
        except ValueError:
            value = None
        if value is None or not is_valid(value):
            raise argparse.ArgumentTypeError(f"cannot be {word!r}. Valid: {valid}.")
        return value

    return parse


def text(word: str) -> str:
    """Refuses bytes that the locale could not decode, which no tokenizer takes."""
    if any("\ud800" <= character <= "\udfff" for character in word):
        raise InputError(f"{word[:60]!a} is not valid text in {sys.getfilesystemencoding()}.")
    return word


def load(args: argparse.Namespace, command: str, needs_turns: str | None) -> tuple["Writer", str]:
    """The model that the flags choose, and which it is, in words."""
    for flag, value in ("--top-p", args.top_p), ("--seed", args.seed):
        if value is not None and not args.temperature:
            raise InputError(f"{flag} has no effect on greedy text. Add --temperature, or leave it out.")
    if args.config_dir:
        make_importable(args.config_dir)
    machine.import_torch()
    return _load(args, command, needs_turns)


@phase("Loading the model")
def _load(args: argparse.Namespace, command: str, needs_turns: str | None) -> tuple["Writer", str]:
    from gacc.launcher.assembly.instantiate import make_task
    from gacc.launcher.training import trained_model, writer

    device = trained_model.choose_device(args.device)
    reader, description = chosen_weights.open_reader(args)
    run = run_folder.run_of(reader.folder)
    if run is not None:
        restore_modules(run)
    config = from_dict(reader.manifest.config).in_folder(run)
    task = make_task(config)
    decoding = writer.Decoding(args.max_new_tokens, args.temperature, args.top_p or 1.0, args.seed)
    writer.require_able(task, command, decoding, needs_turns)
    return writer.Writer(trained_model.load(config, task, reader, device), decoding), description


class Reply:
    """Shows one text. It keeps what has come, also after an interruption."""

    def __init__(self, prompt: str, args: argparse.Namespace) -> None:
        self.text = ""
        self._prompt = prompt
        self._args = args
        self._shown = 0

    def show(self, stream: Iterable["Written"]) -> None:
        has_ended = False
        try:
            for written in stream:
                self.text, has_ended = written
                if not self._args.json:
                    self._print_new(self.text.rstrip(_INCOMPLETE))
        finally:
            if not self._args.json:
                self._print_new(self.text)
                echo()
        if self._args.json:
            echo(strict_json({"prompt": self._prompt, "text": self.text}))
        elif not has_ended:
            echo_stderr(f"gacc: cut off at --max-new-tokens {self._args.max_new_tokens}")

    def _print_new(self, text: str) -> None:
        """Tabs stay, since code has them. All other control characters are spelt out."""
        encoding = sys.stdout.encoding or "utf-8"
        parts = text[self._shown :].split("\t")
        self._shown = max(self._shown, len(text))
        print(*(printable(part, encoding) for part in parts), sep="\t", end="", flush=True)
