"""What an export takes from `model.pretrained`: its other files, its tensors' names, and the tensors that go unused.

A run keeps these in its folder when it starts, so that it exports them once the source is gone.
"""

import json
import logging
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from gacc.launcher.checkpoint import directory
from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.checkpoint.rounding import rounded_lazily
from gacc.launcher.io import run_files, staging
from gacc.recipes.hub import companions, locations, weights
from gacc.recipes.hub.headers import read_headers
from gacc.recipes.hub.source import COPY, Pretrained
from gacc.recipes.hub.stored import StoredTensor, headers_in

log = logging.getLogger(__name__)

_FOLDER = f"{COPY}/original"
_FILES = "files"
KEPT_FILES = f"{_FOLDER}/{_FILES}"
"""The folder in a run that holds its copy of the source's other files."""
_LEFT_OUT = "left_out.json"
_NAMES = "tensors.json"
_UNUSED = "model.safetensors"
_TOKEN_TABLE = re.compile(r"(embed_tokens|head)\.weight$")


@dataclass(frozen=True)
class Spelling:
    """How a trained model's tensors relate to the stored ones."""

    canonical: Callable[[str], str]
    """Maps all the names under which a tensor may be stored to one name."""
    unused: Collection[str]
    """The stored tensors that the model has no place for, apart from a head that it has replaced."""
    prefix: str
    """The start of the names of the body's tensors. A file that has only the body leaves it out."""


class Original:
    def __init__(self, source: Pretrained) -> None:
        self.source = source

    def _kept(self, name: str) -> Path | None:
        """The path of the run's copy of `name`, if it has one.

        A run with no checkpoint may have been started before on another source, so its copy does not count.
        """
        if self.source.run_dir is None or not self.source.resumes:
            return None
        path = self.source.run_dir / _FOLDER / name
        return path if path.exists() else None

    @cached_property
    def names(self) -> list[str]:
        """The stored tensors' names. Empty under `model.init=random`, or if they are gone and were never kept."""
        path = self._kept(_NAMES)
        if path is None:
            return list(self._stored)
        names = self.source.read_json(path).get("names")
        if not isinstance(names, list):
            raise self.source.error(f"{path} has no list of names. Restore it.")
        return names

    @property
    def has_untrained_parts(self) -> bool:
        """Whether an export can take untrained parts, such as a vision tower, from here.

        If not, the model must hold them, as it does in older runs that kept nothing of their source.
        """
        if self.source.resumes:
            return self._kept(_NAMES) is not None and bool(self.names)
        return self.source.with_weights

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        if self._is_lost:
            return {}
        return read_headers(self.source) or {}

    @property
    def _is_lost(self) -> bool:
        """Whether a run's source was a folder that is gone. A model of that name on the hub would be another."""
        if not self.source.resumes or self._is_from_hub:
            return False
        return not locations.find(self.source.name, self.source.run_dir).is_dir()

    @property
    def _is_from_hub(self) -> bool:
        """Whether the run fetched its source. A local folder of the same name comes before the hub."""
        run = self.source.run_dir
        if run is None or locations.find(self.source.name, run).is_dir():
            return False
        return locations.pin(self.source.name, run).exists()

    def keep(self, unused: Collection[str], data: Collection[Path]) -> None:
        """Writes all this into a new run's folder, a tensor at a time. Of the tensors, only `unused` are written."""
        run = self.source.run_dir
        assert run is not None
        with run_files.adding(run, replaced=_FOLDER) as draft:
            folder = draft / _FOLDER
            folder.mkdir(parents=True)
            left_out = self._copy_files(folder / _FILES, data)
            if left_out:
                log.info("%s", companions.left_out_message(self.source.name, left_out))
                (folder / _LEFT_OUT).write_text(json.dumps(left_out))
            if unused:
                log.info(
                    "Keeping the %d tensors of %s that do not train, for the export.", len(unused), self.source.name
                )
                LazyState({name: self._stored[name].lazy() for name in unused}, shard_bytes=2**63).save(folder)
            (folder / _NAMES).write_text(json.dumps({"names": self.names}))
            for path in staging.files_in(folder):
                directory.sync(path)

    def export_files(self, target: Path, data: Collection[Path]) -> None:
        """Copies the files other than the weights into an export, and names those that are left out."""
        record = self._kept(_LEFT_OUT)
        left_out = {} if record is None else self.source.read_json(record)
        left_out |= self._copy_files(target, data)
        if left_out:
            log.warning("%s", companions.left_out_message(self.source.name, left_out))

    def _copy_files(self, target: Path, data: Collection[Path]) -> dict[str, str]:
        """Copies the model's files that `target` lacks. Returns the names of those left out, each with the reason."""
        folder = self._kept(_FILES)
        if folder is None and not self._is_lost:
            folder = self.source.files_folder()
        if folder is None:
            log.warning(
                "The files of %s are out of reach, so an export lacks its licence and the like.", self.source.name
            )
            return {}

        # A resume may have made a file the run's data after the run had copied it.
        source_folder = locations.find(self.source.name, self.source.run_dir).resolve()
        copies_of_data = {folder.resolve() / path.name for path in data if path.parent == source_folder}
        with self.source.reading(folder):
            paths, left_out = companions.files_in(folder, {*data, *copies_of_data}, self._is_from_hub)
        for path in paths:
            copy = target / path.relative_to(folder)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
        return {path.relative_to(folder).as_posix(): reason for path, reason in left_out.items()}

    def completed(
        self, trained: LazyState, tied: Collection[str], spelling: Spelling, vocabulary: tuple[int, int]
    ) -> LazyState:
        """The tensors of an export: the trained ones under their stored names, and then the unused ones.

        Those in `tied` are copies, which are written only if they were stored. `vocabulary` is the vocabulary's size
        in the source and in the trained model.
        """
        stored_names = self._stored_names(trained, tied, spelling)
        added_prefix = _prefix_to_add(stored_names, spelling.prefix)
        tensors = {}
        for name, stored_name in stored_names.items():
            if stored_name is None:
                exported_name = name
            elif name.startswith(spelling.prefix):
                exported_name = added_prefix + stored_name
            else:
                exported_name = stored_name
            tensors[exported_name] = trained.tensors[name]

        dtype = weights_dtype(trained)
        for name, stored in self._unused_tensors(spelling.unused).items():
            tensor = _grown(name, stored.lazy(), *vocabulary)
            tensors[added_prefix + name] = _in_dtype(name, tensor, dtype)
        return replace(trained, tensors=tensors)

    def _stored_names(self, trained: LazyState, tied: Collection[str], spelling: Spelling) -> dict[str, str | None]:
        """Maps each trained tensor that is to be written to its stored name, or to None if it is new."""
        unused = set(spelling.unused)
        by_canonical_name = {spelling.canonical(name): name for name in self.names if name not in unused}
        stored_names = {}
        for name in trained:
            stored_name = by_canonical_name.get(spelling.canonical(name))
            if stored_name is not None or name not in tied:
                stored_names[name] = stored_name
        return stored_names

    def _unused_tensors(self, names: Collection[str]) -> dict[str, StoredTensor]:
        if not names:
            return {}
        path = self._kept(_UNUSED)
        found = self._stored if path is None else headers_in(self.source, path)
        for name in names:
            if name not in found:
                raise self.source.error(
                    f"the export needs its {name}, which is neither in its files nor in the run's {_FOLDER}/. "
                    "Restore one of the two."
                )
        return {name: found[name] for name in names}


def _prefix_to_add(stored_names: Mapping[str, str | None], prefix: str) -> str:
    """`prefix` if the source holds a bare body and the export adds a head, since loaders refuse that mix. Else ""."""
    adds_a_head = any(stored is None and not name.startswith(prefix) for name, stored in stored_names.items())
    is_bare = any(name == f"{prefix}{stored}" for name, stored in stored_names.items())
    return prefix if adds_a_head and is_bare else ""


def weights_dtype(state: LazyState) -> torch.dtype:
    """The dtype that the export was asked for: that of the trained matrices."""
    likes = [tensor.like for tensor in state.tensors.values() if tensor.like.is_floating_point()]
    return max(likes, key=Tensor.numel).dtype


def _grown(name: str, tensor: LazyTensor, before: int, now: int) -> LazyTensor:
    """A layer for multi-token prediction may have its own embedding and head, which must fit the vocabulary."""
    if now > before and _TOKEN_TABLE.search(name) and tensor.like.dim() == 2 and len(tensor.like) == before:
        return tensor.map(partial(weights.with_mean_rows, rows=now))
    return tensor


def _in_dtype(name: str, tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """A tensor keeps its stored dtype, unless the export is in a narrower one."""
    if not tensor.like.is_floating_point() or tensor.like.itemsize <= dtype.itemsize:
        return tensor
    return rounded_lazily(name, tensor, dtype)
