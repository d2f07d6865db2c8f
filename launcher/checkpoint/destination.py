"""The folder that an export goes to: what may be replaced there, and what refuses the export."""

import contextlib
import fnmatch
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from gacc.launcher.checkpoint import manifest
from gacc.launcher.checkpoint.lazy_state import WHOLE
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.tensors import EXTRA
from gacc.launcher.config import inputs
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.schema import TASK_SETTINGS
from gacc.launcher.errors import InputError
from gacc.launcher.io import export_files, run_files, run_folder, staging
from gacc.launcher.io.export_files import ADAPTER, CARD, GROUPS, SETTINGS, TOKENIZER, WEIGHTS, WHOLE_MODEL

Form = Literal["plain", "model", "adapter", "own"]
"""Only the weights; a folder for `transformers`; one for `peft`; or whatever a user's task writes."""

_KNOWN_IN_ADVANCE: dict[Form, tuple[str, ...]] = {
    "plain": WEIGHTS,
    "model": (*SETTINGS, *WEIGHTS, *TOKENIZER),
    "adapter": ADAPTER,
    "own": (),
}


class Destination:
    def __init__(self, out: Path, reader: Reader, form: Form, card: Callable[[Path], str] | None = None) -> None:
        """Refuses a folder that the export of `reader` cannot go to, as far as that is known before it is made.

        `card` gives the model card for a folder that holds the rest of the export.
        """
        self.files: dict[str, Path] = {}
        """Once the export is written: its files, by name."""
        self.spared: dict[str, bytes] = {}
        """The content of those that were not written, because a user's file has their name."""
        self._card = card
        self._out = out
        self._form = form
        self._inputs = _inputs(reader)
        try:
            self._require_apart(reader)
            if form != "own":
                self._require_one_kind(form == "adapter", set())
            self._old = export_files.earlier(out) or _unmarked_weights(out, reader)
            self._spare_inputs(self._old)
            self._require_ours(self._find(_KNOWN_IN_ADVANCE[form]))
        except OSError as error:
            raise self._unwritable(error) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields an empty folder to write the export in, which then takes the place of the earlier one."""
        try:
            with export_files.replacing(self._out, self._old, self._check) as draft:
                yield draft
                documents = list(export_files.DOCUMENTS) if self._form == "model" else []
                if self._card is not None and not os.path.lexists(draft / CARD):  # A task may write its own.
                    (draft / CARD).write_text(self._card(draft), encoding="utf-8")
                    documents.append(CARD)
                self._spare(documents, draft)
                _make_weights_readable(draft)
        except (OSError, SafetensorError) as error:
            raise self._unwritable(error) from None

    def _spare(self, documents: Iterable[str], draft: Path) -> None:
        """A user's own README or licence stays, in place of the export's."""
        for path in self._find(documents):
            drafted = draft / path.name
            if path not in self._old and drafted.is_file():
                self.spared[path.name] = drafted.read_bytes()
                self.files[path.name] = path
                drafted.unlink()

    def _check(self, new: set[Path]) -> None:
        """Refuses what shows only once the export's files are known."""
        self._spare_inputs(new)
        names = [path.relative_to(self._out).as_posix() for path in new]
        self._require_one_kind(ADAPTER[0] in names, new)
        for group in GROUPS:
            if any(fnmatch.filter(names, pattern) for pattern in group):
                self._require_ours(path for path in self._find(group) if path not in new)
        # A task's own export may write beside the folder.
        self.files |= {name.removeprefix("../"): self._out / name for name in sorted(names)}

    def _require_ours(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._old:
                raise export_files.in_the_way(path)

    def _unwritable(self, error: Exception) -> InputError:
        return InputError(f"Cannot write in {self._out}: {getattr(error, 'strerror', None) or error}.")

    def _find(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self._out.glob(pattern))]

    def _require_apart(self, reader: Reader) -> None:
        """Refuses a folder that is read as a whole: a model, a tokenizer, another run or a part of a run."""
        out = inputs.real(self._out)
        for each in self._inputs:
            if each.kind in ("model", "run") and each.real == out:
                raise InputError(f"{self._out} is this run's {each}, which is never written to. Use another folder.")
        is_part = out.name in ("tokenizer", "pretrained", run_folder.BASE) and run_files.is_run(out.parent)
        is_kept = is_part and any(run_files.is_ours(out.parent, path) for path in staging.files_in(out))
        if is_kept or out == inputs.real(reader.folder) or run_files.is_in_a_run(out / manifest.FILE):
            raise InputError(f"{self._out} holds files that a run needs to resume. Use another folder.")

    def _require_one_kind(self, is_adapter: bool, new: set[Path]) -> None:
        """Refuses to put an adapter beside a whole model, or the reverse."""
        other_kind = WHOLE_MODEL if is_adapter else ADAPTER
        others = [path for path in self._find(other_kind) if path not in new]
        if others and is_adapter:
            raise InputError(
                f"{self._out} holds a whole model ({others[0].name}), which loaders would add the adapter to. "
                "Use another folder."
            )
        if others:
            raise InputError(
                f"{self._out} holds an adapter ({others[0].name}), which loaders would add to the exported weights. "
                "Use another folder."
            )

    def _spare_inputs(self, changed: Iterable[Path]) -> None:
        """Refuses to write or remove a file that an input names, links to, or has in a folder that is read whole."""
        for path in changed:
            place = inputs.real(path.parent) / path.name
            for each in self._inputs:
                is_read_whole = each.kind in ("model", "run") or (each.kind == "unknown" and os.path.lexists(path))
                if place in each.reached or (is_read_whole and place.parent in each.reached):
                    raise InputError(f"This run reads {path}, by {each}, so that stays as it is. Use another folder.")


def _make_weights_readable(folder: Path) -> None:
    """safetensors makes files that only their owner can read, which a server under another user cannot load."""
    umask = os.umask(0o077)  # The only way to read it is to set it.
    os.umask(umask)
    for path in folder.rglob("*.safetensors"):
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            if not path.is_symlink():
                path.chmod(0o666 & ~umask)


def _inputs(reader: Reader) -> list[inputs.Input]:
    """What the run reads. A relative path may be meant from here, or from the working directory that the run had."""
    folders = [Path()]
    if run := run_folder.run_of(reader.folder):
        folders += run_folder.modules(run)
    # A new folder with the hub name of an adapter's base would be read in its place.
    needed = TASK_SETTINGS.start_keys if reader.manifest.needs_first_weights else ()
    return inputs.of(from_dict(reader.manifest.config), folders, needed)


def _unmarked_weights(out: Path, reader: Reader) -> set[Path]:
    """A plain export of the first release has no mark. It is known by being equal to one of the run's checkpoints."""
    path = out / WHOLE
    if path.is_symlink() or not path.is_file() or export_files.read(out) is not None:
        return set()
    run = run_folder.run_of(reader.folder)
    checkpoints = run_folder.checkpoints(run) if run else [reader.folder]
    for folder in checkpoints:
        with contextlib.suppress(manifest.Damaged, InputError, SafetensorError):
            if _holds(path, Reader(folder, manifest.read(folder))):
                return {path}
    return set()


def _holds(path: Path, reader: Reader) -> bool:
    names = {name for name in (*reader.manifest.tensors, *reader.manifest.aliases) if not name.endswith(EXTRA)}
    with safe_open(path, "pt") as file:
        return set(file.keys()) == names and all(file.get_tensor(name).equal(reader.whole(name)) for name in names)
