"""`gacc completion`: print a shell's completion script, and answer that script's questions."""

import argparse
import contextlib

from gacc.launcher.commands import shells
from gacc.launcher.errors import InputError

_DESCRIPTION = """Print the script that completes gacc's commands, flags, keys, values and runs in a shell.

  eval "$(gacc completion bash)"      (in ~/.bashrc)
  eval "$(gacc completion zsh)"       (in ~/.zshrc)
  gacc completion fish | source       (in ~/.config/fish/config.fish)"""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc completion", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shell", choices=shells.SCRIPTS)
    parser.add_argument("--line", help=argparse.SUPPRESS)
    parser.add_argument("--kept", default="", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.line is None:
        print(shells.script(args.shell), end="")
        return 0

    from gacc.launcher.commands.candidates import candidates

    words, _ = shells.split(args.line)
    with contextlib.suppress(OSError, InputError):
        for each in filter(str.isprintable, candidates(words[1:-1], words[-1])):
            print(shells.for_bash(each, args.kept) if args.shell == "bash" else each)
    return 0
