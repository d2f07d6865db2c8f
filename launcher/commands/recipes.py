"""`gacc recipes`: list the recipes and config groups."""

from pathlib import Path

from gacc.launcher.commands.flags import Parser
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.source import SHIPPED, read_text
from gacc.launcher.errors import InputError
from gacc.launcher.report.streams import say


def main(argv: list[str]) -> int:
    parser = Parser("recipes", "List the recipes and config groups.")
    args = parser.parse_args(argv)
    say(parser.format_help() if args.help else listing(Composer(args.config_dir)))
    return 0


def listing(composer: Composer) -> str:
    groups = {path.parent.name for folder in composer.folders for path in folder.glob("*/*.yaml")}
    blocks = []
    for group in sorted(groups, key=lambda name: (name != "recipe", name)):
        plus = "" if group != "recipe" and (SHIPPED / group).is_dir() else "+"
        rows = [
            f"  {f'{plus}{group}={name}':<22} {_summary(path)}".rstrip()
            for name, path in composer.choices(group).items()
        ]
        blocks.append("\n".join([f"{group}:", *rows]))
    return "\n\n".join(blocks)


def _summary(path: Path) -> str:
    """The comment that the file opens with."""
    try:
        lines = read_text(path).splitlines()
    except InputError as error:
        return str(error)
    for line in filter(str.strip, lines):
        if not line.startswith("#"):
            break
        if "@package" not in line:
            return line.lstrip("# ")
    return ""
