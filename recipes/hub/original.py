"""What an export takes from `model.pretrained`: its other files, its tensors' names, and the tensors that go unused.

A run keeps these in its folder when it starts, so that it exports them once the source is gone.
"""

import json
import logging
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from gacc.launcher.checkpoint import directory
from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, staging
from gacc.recipes.hub import companions, locations
from gacc.recipes.hub.source import COPY, Pretrained
from gacc.recipes.hub.stored import StoredTensor, headers_in, read_headers

log = logging.getLogger(__name__)

_FOLDER = f"{COPY}/original"
_FILES, _NAMES, _UNUSED = "files", "tensors.json", "model.safetensors"
_SHOWN = 20
"""The most files that a message names."""
_TOKEN_TABLE = re.compile(r"(embed_tokens|head)\.weight$")


@dataclass(frozen=True)
class Spelling:
    """How a trained model's tensors relate to the stored ones."""

    canonical: Callable[[str], str]
    """Gives the same for all the names under which one tensor may be stored."""
    unused: Collection[str]
    """The stored tensors that the model has no place for, apart from a head that it has replaced."""
    prefix: str
    """The start of the names of the body's tensors. A file that has only the body leaves it out."""


class Original:
    def __init__(self, source: Pretrained) -> None:
        self.source = source

    def _kept(self, name: str) -> Path | None:
        """The run's copy of something, if it has one. Until it has a checkpoint, that may be of another source."""
        if self.source.run_dir is None or not self.source.resumes:
            return None
        path = self.source.run_dir / _FOLDER / name
        return path if path.exists() else None

    @cached_property
    def names(self) -> list[str]:
        """Those of the stored tensors. Empty under `model.init=random`, or if they are gone and were never kept."""
        path = self._kept(_NAMES)
        if path is None:
            return list(self._stored)
        names = self.source.read_json(path).get("names")
        if not isinstance(names, list):
            raise self.source.error(f"{path} has no list of names. Restore it.")
        return names

    @property
    def has_untrained_parts(self) -> bool:
        """Whether an export can take a tower from here. A run that kept nothing has it among its own weights."""
        if self.source.resumes:
            return self._kept(_NAMES) is not None and bool(self.names)
        return self.source.with_weights

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return {} if self._is_lost else read_headers(self.source) or {}

    @property
    def _is_lost(self) -> bool:
        """Whether a run's source was a folder that is gone. A model of that name on the hub would be another."""
        name, run = self.source.name, self.source.run_dir
        if run is None or not self.source.resumes:
            return False
        return not locations.find(name, run).is_dir() and not locations.pin(name, run).exists()

    def keep(self, unused: Collection[str], data: Collection[Path]) -> None:
        """Writes all this into a new run's folder, a tensor at a time. Of the tensors, only `unused` are written."""
        run = self.source.run_dir
        assert run is not None
        with run_files.adding(run, replaced=_FOLDER) as draft:
            folder = draft / _FOLDER
            folder.mkdir(parents=True)
            self.copy_files(folder / _FILES, data)
            if unused:
                log.info(
                    "Keeping the %d tensors of %s that do not train, for the export.", len(unused), self.source.name
                )
                LazyState({name: self._stored[name].lazy() for name in unused}, shard_bytes=2**63).save(folder)
            (folder / _NAMES).write_text(json.dumps({"names": self.names}))
            for path in staging.files_in(folder):
                directory.sync(path)

    def copy_files(self, target: Path, data: Collection[Path]) -> None:
        """Copies the files other than the weights, where `target` lacks them. The files of `data` stay behind."""
        folder = self._kept(_FILES) or (None if self._is_lost else self.source.files_folder())
        if folder is None:
            log.warning(
                "The files of %s are out of reach, so an export lacks its licence and the like.", self.source.name
            )
            return
        # A resumed run may have gone on to a file that was not yet its data when it was kept.
        first = locations.find(self.source.name, self.source.run_dir).resolve()
        copies = {folder.resolve() / path.name for path in data if path.parent == first}
        with self.source.reading(folder):
            paths, staying = companions.files_in(folder, {*data, *copies})
        if staying:
            listed = ", ".join(f"{path.name} ({reason})" for path, reason in list(staying.items())[:_SHOWN])
            more = f" and {len(staying) - _SHOWN} more" if len(staying) > _SHOWN else ""
            log.info("An export leaves out these files of %s: %s%s.", self.source.name, listed, more)
        for path in paths:
            copy = target / path.relative_to(folder)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)

    def completed(
        self, trained: LazyState, tied: Collection[str], spelling: Spelling, vocabulary: tuple[int, int]
    ) -> LazyState:
        """The tensors of an export: the trained ones under their stored names, and then the unused ones.

        Those in `tied` are copies, which are written only if they were stored. `vocabulary` has the stored size and
        the trained one.
        """
        unused = set(spelling.unused)
        stored = {spelling.canonical(name): name for name in self.names if name not in unused}
        names = {name: stored.get(spelling.canonical(name)) for name in trained}
        names = {name: old for name, old in names.items() if old or name not in tied}

        # Loaders refuse a file that has a head, and a body without its prefix.
        prefix = spelling.prefix
        adds_a_head = any(old is None and not name.startswith(prefix) for name, old in names.items())
        is_bare = any(name == f"{prefix}{old}" for name, old in names.items())
        added = prefix if adds_a_head and is_bare else ""

        tensors = {}
        for name, old in names.items():
            if old is None:
                tensors[name] = trained.tensors[name]
            else:
                tensors[added + old if name.startswith(prefix) else old] = trained.tensors[name]
        dtype = weights_dtype(trained)
        for name, tensor in self._tensors(spelling.unused).items():
            tensors[added + name] = _in_dtype(name, _grown(name, tensor.lazy(), *vocabulary), dtype)
        return replace(trained, tensors=tensors)

    def _tensors(self, names: Collection[str]) -> dict[str, StoredTensor]:
        if not names:
            return {}
        path = self._kept(_UNUSED)
        found = self._stored if path is None else headers_in(self.source, path)
        if lost := [name for name in names if name not in found]:
            raise self.source.error(
                f"the export needs its {lost[0]}, which is neither in its files nor in the run's {_FOLDER}/. "
                "Restore one of the two."
            )
        return {name: found[name] for name in names}


def weights_dtype(state: LazyState) -> torch.dtype:
    """The dtype that the export was asked for: that of the trained matrices."""
    likes = [tensor.like for tensor in state.tensors.values() if tensor.like.is_floating_point()]
    return max(likes, key=Tensor.numel).dtype


def _grown(name: str, tensor: LazyTensor, before: int, now: int) -> LazyTensor:
    """A layer for multi-token prediction may have its own embedding and head, which must fit the vocabulary."""
    if now > before and _TOKEN_TABLE.search(name) and tensor.like.dim() == 2 and len(tensor.like) == before:
        return tensor.map(partial(_with_mean_rows, now - before))
    return tensor


def _with_mean_rows(count: int, table: Tensor) -> Tensor:
    return torch.cat([table, table.mean(0).expand(count, -1)])


def _in_dtype(name: str, tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """A tensor keeps its stored dtype, unless the export is in a narrower one."""
    if not tensor.like.is_floating_point() or tensor.like.itemsize <= dtype.itemsize:
        return tensor

    def rounded() -> Tensor:
        exact = tensor.load()
        values = exact.to(dtype)
        if (lost := values.isinf() & exact.isfinite()).any():
            raise InputError(
                f"--dtype cannot hold {name}, which has the value {exact[lost][0]:.3g}. Use a wider dtype."
            )
        return values

    return LazyTensor(tensor.like.to(dtype), rounded)
