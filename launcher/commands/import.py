"""`gacc import`: print a recipe for another trainer's config."""

import argparse
import contextlib
import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.importing.batch import Batch
from gacc.launcher.importing.files import to_recipe
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.io.files import as_typed, expanded
from gacc.launcher.io.streams import echo_stderr
from gacc.launcher.io.text import one_line

_DESCRIPTION = """Print a recipe for an Axolotl or LLaMA-Factory YAML, or a DeepSpeed JSON.

  gacc import qlora.yml > mine.yaml
  gacc import sft.yaml data/dataset_info.json ds_z3.json --gpus 8 > mine.yaml
  gacc train --from mine.yaml

Keys that have no counterpart are named on standard error."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc import", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="a config, its DeepSpeed JSON or dataset_info.json")
    parser.add_argument("--gpus", type=int, metavar="N", help="the GPUs that it ran on, which multiply its batch (1)")
    args = parser.parse_intermixed_args(argv)
    if args.gpus is not None and args.gpus < 1:
        raise InputError(f"--gpus cannot be {args.gpus}. Valid: a whole number >= 1.")

    batch = Batch(args.gpus)
    paths = list(map(expanded, args.files))
    recipe = to_recipe(paths, batch)
    print(recipe.text(unicode=sys.stdout.encoding == "utf-8"), flush=True)
    _show_differences(recipe)
    if gpus := batch.assumed_gpus:
        size = recipe.values["batch.size"]
        _say(f"gacc: batch.size is {size}, as on {gpus} GPU(s). If the config ran on more, import it with --gpus N.")
    _show_next_commands(recipe, argv, paths[0])
    return 0


def _show_differences(recipe: Recipe) -> None:
    if not recipe.differences:
        return
    _say(f"gacc: these keys of {recipe.trainer} have no exact counterpart:")
    for key, instead in recipe.differences.items():
        if instead:
            _say(f"  {key}: {instead}.")
    if left_out := [key for key, instead in recipe.differences.items() if not instead]:
        _say(f"  Left out: {', '.join(left_out)}.")


def _say(text: str) -> None:
    """A line on standard error, which a terminal gets broken between words."""
    text = one_line(text)
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns
        text = textwrap.fill(text, width, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False)
    echo_stderr(text)


def _show_next_commands(recipe: Recipe, argv: list[str], config: Path) -> None:
    saved = _output_file()
    name = saved or _free_name(config)
    train = ["gacc", "train", "--from", name]
    if recipe.base is None:
        train += ["+recipe=sft", "model.pretrained=MODEL"]
    if not any(key.startswith(("data.path", "data.mix")) for key in recipe.values):
        train.append("data.path=FILE")
    if saved:
        echo_stderr("gacc: train it with:")
    else:
        echo_stderr("gacc: save the recipe and train it with:")
        echo_stderr(f"  {shlex.join(['gacc', 'import', *argv])} > {shlex.quote(name)}")
    echo_stderr(f"  {shlex.join(train)}")


def _output_file() -> str | None:
    """The file that standard output goes to, if the system tells."""
    with contextlib.suppress(OSError):
        path = Path(f"/proc/self/fd/{sys.stdout.fileno()}").resolve()
        if path.is_file():
            return as_typed(path)
    return None


def _free_name(config: Path) -> str:
    """A name for the recipe that no file has, since the shell would overwrite that."""
    name = f"{config.stem}.gacc.yaml"
    number = 1
    while os.path.lexists(name):
        number += 1
        name = f"{config.stem}.gacc-{number}.yaml"
    return as_typed(Path(name).absolute())
