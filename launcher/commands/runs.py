"""`gacc runs`: list runs, newest first."""

import argparse
import json
import os
from pathlib import Path

from gacc.launcher.config import latest
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder, run_search
from gacc.launcher.io.columns import table
from gacc.launcher.io.streams import echo
from gacc.launcher.results import listing
from gacc.launcher.results.summary import summarise


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc runs", description="List the runs in a folder and its subfolders, the one that was started last first."
    )
    parser.add_argument("folder", nargs="?", type=latest.argument, metavar="FOLDER", help="where to look (runs/)")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each run")
    args = parser.parse_args(argv)

    if args.folder and not os.path.isdir(args.folder):  # noqa: PTH112  (pathlib raises where access is denied)
        raise InputError(f"{args.folder} is not a folder. Name one that holds runs.")
    top = args.folder or Path(run_folder.RUNS)
    runs = map(summarise, run_search.find(top))
    if args.json:
        echo(json.dumps(list(map(listing.as_json, runs)), indent=2, allow_nan=False))
    elif rows := list(map(listing.as_row, runs)):
        echo(table([listing.HEADER, *rows]))
    else:
        echo(f"There are no runs in {top}. `gacc train +recipe=bert` makes one.")
    return 0
