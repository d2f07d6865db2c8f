"""Telling gacc's own files from a user's data, in a folder that holds both."""

from collections.abc import Collection
from pathlib import Path

from gacc.launcher.io import export_files, run_files


def by_gacc(files: Collection[Path]) -> set[Path]:
    """Those of `files` that are part of a run folder or of an export."""
    folders = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    exported = {folder / name for folder in folders for name in export_files.read(folder) or ()}
    return {file for file in files if file in exported or run_files.is_in_a_run(file)}
