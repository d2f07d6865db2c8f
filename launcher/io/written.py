"""Telling gacc's own files from a user's data, in a folder that holds both."""

from collections.abc import Collection
from pathlib import Path

from gacc.launcher.io import export_files, run_files


def by_gacc(files: Collection[Path]) -> set[Path]:
    """Those of `files` that are part of a run folder or of an export."""
    folders: set[Path] = set()
    for parent in {file.parent for file in files}:
        folders |= {parent, *parent.parents}
    exported: set[Path] = set()
    for folder in folders:
        record = export_files.read(folder) or {}
        exported |= {folder / name for name in record}
    return {file for file in files if file in exported or run_files.is_in_a_run(file)}


def before_the_start(files: Collection[Path], run: Path) -> dict[Path, Path]:
    """The files of run folders that may have existed when `run` first read its data.

    Each maps to the file that holds its content of that time: a copy among the receipts, or else the file itself.
    """
    run = run.resolve()
    found = {file for file in files if run_files.is_in_a_run(file) and not _was_written_later(run, file.resolve())}
    if any(file.suffix == ".safetensors" for file in found):  # Weights are no text, and would have ended that start.
        return {}
    copies = {file: file.parent / run_files.RECEIPTS / file.name for file in found}
    return {file: copy if copy.is_file() else file for file, copy in copies.items()}


def _was_written_later(run: Path, file: Path) -> bool:
    """Whether `run` wrote `file` once its data had been read. A new branch has the data that its trunk read."""
    if not (file.is_relative_to(run) and run_files.has_our_name(run, file)):
        return False
    name = file.relative_to(run).as_posix()
    receipts = run / run_files.RECEIPTS
    if receipts.is_dir():
        return not (receipts / name).is_file()
    return name not in run_files.WRITTEN_FIRST
