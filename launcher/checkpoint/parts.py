"""The safetensors files that hold a checkpoint's tensors, one for each rank that saved it."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from gacc.launcher.checkpoint import tensor_file
from gacc.launcher.checkpoint.manifest import WEIGHTS, Damaged, Entry, Manifest, Part
from gacc.launcher.errors import InputError


def write(path: Path, tensors: Mapping[Entry, Sequence[Tensor]]) -> Part:
    """Writes and syncs a part, from each tensor's chunks.

    Not `save_file`: this hashes as it goes, makes no second copy of the tensors, and lets go of the interpreter's
    lock, so that training runs meanwhile.
    """
    entries = sorted(tensors, key=lambda entry: -tensors[entry][0].itemsize)  # Keeps every tensor aligned.
    start = tensor_file.header({entry.key: (tensors[entry][0].dtype, (entry.length,)) for entry in entries})
    blocks = [start, *(tensor_file.raw(chunk) for entry in entries for chunk in tensors[entry])]
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for block in blocks:
            file.write(block)
            digest.update(block)
        file.flush()
        os.fsync(file.fileno())
    return Part(file=path.name, bytes=sum(map(len, blocks)), sha256=digest.hexdigest(), entries=entries)


def verify(folder: Path, part: Part) -> None:
    try:
        with (folder / part.file).open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) != part.bytes:
                raise Damaged(f"{part.file} has {size:,} bytes instead of {part.bytes:,}")
            if hashlib.file_digest(file, "sha256").hexdigest() != part.sha256:
                raise Damaged(f"{part.file} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{part.file} cannot be read: {error.strerror}") from None


class Reader:
    """A checkpoint as a `WeightSource`: reads any run of any tensor, whichever parts it was saved in."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._files: dict[str, Any] = {}
        self._index: defaultdict[tuple[str, str], list[tuple[Entry, str]]] = defaultdict(list)
        for part in manifest.parts:
            for entry in part.entries:
                self._index[entry.kind, entry.name].append((entry, part.file))

    def hold(self) -> None:
        """Maps every part now, so that a live run may prune this checkpoint before it is read."""
        for part in self.manifest.parts:
            self._open(part.file)

    def _open(self, file: str) -> Any:
        if file not in self._files:
            try:
                self._files[file] = safe_open(self.folder / file, "pt")
            except FileNotFoundError:
                raise InputError(f"{self.folder} was removed while it was read. Try again.") from None
        return self._files[file]

    def stored_name(self, name: str) -> str:
        return self.manifest.aliases.get(name, name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        stored = self.manifest.tensors.get(self.stored_name(name))
        return None if stored is None else stored.shape

    def fill(self, name: str, offset: int, out: Tensor, kind: str = WEIGHTS) -> None:
        """Copies a run of a tensor into `out`. A moment that was never saved stays as it is."""
        for entry, file in self._index[kind, self.stored_name(name)]:
            start, end = max(entry.offset, offset), min(entry.offset + entry.length, offset + len(out))
            if start < end:
                run = self._open(file).get_slice(entry.key)[start - entry.offset : end - entry.offset]
                out[start - offset : end - offset].copy_(run)

    def whole(self, name: str, kind: str = WEIGHTS) -> Tensor:
        stored = self.manifest.tensors[self.stored_name(name)]
        flat = torch.zeros(math.prod(stored.shape), dtype=getattr(torch, stored.dtype))
        self.fill(name, 0, flat, kind)
        return flat.view(stored.shape)
