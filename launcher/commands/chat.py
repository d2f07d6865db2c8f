"""`gacc chat`: a conversation with a run's model."""

import argparse
import contextlib
import importlib
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gacc.launcher.commands import next_steps, writing
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import as_typed
from gacc.launcher.io.streams import echo_stderr

if TYPE_CHECKING:
    from gacc.launcher.task.writing import Turn, Written
    from gacc.launcher.training.writer import Writer

_KEYS = "Ctrl-C stops a reply, /clear starts anew, and Ctrl-D or /exit ends."
_DESCRIPTION = f"""Talk to a run's model. Each line is a message, and a line that ends in a backslash goes on.
{_KEYS}

  gacc chat runs/mine
  gacc chat latest --system "Be brief." --temperature 0.7"""


def main(argv: list[str]) -> int:
    args = writing.parser("chat", _DESCRIPTION).parse_args(argv)
    writer, description = writing.load(args, "chat", needs_turns="`gacc chat`")
    conversation = _Conversation(writer, args)
    is_live = sys.stdin.isatty()
    if is_live:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` editing and a history.
        echo_stderr(f"Talking to {description.rstrip(',')}\n{_KEYS}")

    for message in _messages(is_live):
        if message.strip() == "/exit":
            break
        if message.strip() == "/clear":
            conversation.clear()
            continue
        try:
            conversation.answer(writing.text(message))
        except (InputError, KeyboardInterrupt) as problem:
            if not is_live:
                raise
            echo_stderr(f"gacc: {str(problem) or 'stopped'}")
    if is_live:
        echo_stderr(f"To share this model:\n  {_export_command(args)}")
    return 0


def _messages(is_live: bool) -> Iterator[str]:
    """The user's messages, without empty ones. At a terminal, Ctrl-C drops the one that is being typed."""
    shows_mark = is_live and sys.stdout.isatty()
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "\n>>> ") if shows_mark else "")
        except EOFError:
            if shows_mark:
                print()
            return
        except KeyboardInterrupt:
            if not is_live:
                raise
            echo_stderr("\ngacc: Ctrl-D or /exit ends the chat")
            lines = []
            continue
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not valid text in {error.encoding}.") from None
        line = line.removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message = "\n".join(lines)
            lines = []
            if message.strip():
                yield message


class _Conversation:
    def __init__(self, writer: "Writer", args: argparse.Namespace) -> None:
        self._writer = writer
        self._args = args
        self._system = [] if args.system is None else [{"role": "system", "content": args.system}]
        self._earlier: list[Turn] = []
        writer.write([*self._system, {"role": "user", "content": "Hello"}])  # It refuses a system message at once.

    def clear(self) -> None:
        self._earlier = []

    def answer(self, message: str) -> None:
        asked = {"role": "user", "content": message}
        stream = self._begin(asked)
        reply = writing.Reply(message, self._args)
        try:
            reply.show(stream)
        finally:
            if reply.text:
                self._earlier += [asked, {"role": "assistant", "content": reply.text}]

    def _begin(self, asked: "Turn") -> Iterator["Written"]:
        """Forgets the oldest exchanges, until the model has room for the rest."""
        from gacc.launcher.task.writing import TooLong

        forgotten = 0
        while True:
            try:
                stream = self._writer.write([*self._system, *self._earlier[2 * forgotten :], asked])
                break
            except TooLong:
                if 2 * forgotten == len(self._earlier):
                    raise
                forgotten += 1
        if forgotten:
            del self._earlier[: 2 * forgotten]
            echo_stderr(f"gacc: the context is full, so the model forgets the oldest {forgotten} exchange(s)")
        return stream


def _export_command(args: argparse.Namespace) -> str:
    flags = [flag for flag, is_set in (("--best", args.best), ("--ema", args.ema)) if is_set]
    if args.config_dir:
        flags += ["--config-dir", shlex.quote(str(args.config_dir))]
    out = next_steps.free_name("exports", run_folder.named_by(args.source) or args.source)
    return " ".join(["gacc export", shlex.quote(as_typed(args.source)), out, *flags])
