"""The safetensors files that hold a checkpoint's tensors, one for each rank that saved it."""

import contextlib
import hashlib
import itertools
import math
import os
import resource
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gacc.launcher.checkpoint import tensor_file
from gacc.launcher.checkpoint.manifest import AVERAGE, WEIGHTS, Damaged, Entry, Manifest, Part
from gacc.launcher.checkpoint.staging import Snapshot
from gacc.launcher.cluster import watchdog
from gacc.launcher.errors import InputError
from gacc.launcher.model.first_weights import WeightSource
from gacc.ops.placement import Runs

_SYNC_BYTES = 1 << 32
"""The most bytes that wait for one sync, during which the watchdog sees no progress."""


@dataclass(frozen=True)
class Contents:
    """What a part is to hold, in the order of the file."""

    dtypes: dict[Entry, torch.dtype]
    values: Snapshot

    @classmethod
    def of(cls, tensors: Mapping[Entry, Tensor], limit: int, device: torch.device) -> "Contents":
        """Takes a snapshot of the tensors, in which at most `limit` bytes are copies."""
        entries = sorted(tensors, key=lambda entry: -tensors[entry].itemsize)  # Keeps every tensor aligned.
        values = Snapshot([tensors[entry] for entry in entries], limit, device)
        return cls({entry: tensors[entry].dtype for entry in entries}, values)


def write(path: Path, contents: Contents) -> Part:
    """Writes and syncs a part.

    Not `save_file`: this hashes as it goes, makes no second copy of the tensors, and lets go of the interpreter's
    lock, so that training runs meanwhile.
    """
    start = tensor_file.header({entry.key: (dtype, (entry.length,)) for entry, dtype in contents.dtypes.items()})
    digest = hashlib.sha256()
    size = 0
    with path.open("wb") as file:
        for block in itertools.chain([memoryview(start)], map(tensor_file.raw, contents.values)):
            file.write(block)
            digest.update(block)
            size += len(block)
            if size % _SYNC_BYTES < len(block):  # This block has passed a multiple of _SYNC_BYTES.
                os.fsync(file.fileno())
            watchdog.beat()
        file.flush()
        os.fsync(file.fileno())
    return Part(file=path.name, bytes=size, sha256=digest.hexdigest(), entries=list(contents.dtypes))


def verify(folder: Path, part: Part) -> None:
    try:
        with (folder / part.file).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != part.bytes:
                raise Damaged(f"{part.file} has {size:,} bytes instead of {part.bytes:,}")
            if hashlib.file_digest(file, "sha256").hexdigest() != part.sha256:
                raise Damaged(f"{part.file} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{part.file} cannot be read: {error.strerror}") from None


class Reader:
    """A checkpoint as a `WeightSource`: reads any slice of any tensor, whichever parts it was saved in."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._files: dict[str, tensor_file.TensorFile] = {}
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2  # Half are left for sockets and data.
        self._index: defaultdict[tuple[str, str], list[tuple[Entry, str]]] = defaultdict(list)
        for part in manifest.parts:
            for entry in part.entries:
                self._index[entry.kind, entry.name].append((entry, part.file))

    def hold(self) -> None:
        """Opens the parts now, so that a live run may prune this checkpoint before it is read."""
        for part in self.manifest.parts[: self._most_open]:
            with self._explained():
                self._open(part.file)

    def _open(self, name: str) -> tensor_file.TensorFile:
        if name not in self._files:
            if len(self._files) >= self._most_open:
                self._files.popitem()  # The newest, so that the held ones stay.
            self._files[name] = tensor_file.TensorFile(self.folder / name)
        return self._files[name]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, EOFError):
            raise InputError(f"{self.folder} was removed or changed while it was read. Try again.") from None
        except OSError as error:
            raise InputError(f"{self.folder} cannot be read: {error.strerror}.") from None

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.manifest.tensors

    def stored_name(self, name: str) -> str:
        return self.manifest.stored_name(name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        stored = self.manifest.tensors.get(self.stored_name(name))
        return None if stored is None else stored.shape

    def moments_of(self, name: str) -> list[str]:
        return [kind for kind in self.manifest.moments if self._index[kind, self.stored_name(name)]]

    def fill(self, name: str, offset: int, out: Tensor, kind: str = WEIGHTS) -> None:
        """Copies a slice of a tensor into `out`. A moment that was never saved stays as it is."""
        for entry, file in self._index[kind, self.stored_name(name)]:
            if entry.runs is not None:
                self._fill_from_runs(entry, entry.runs, file, offset, out)
                continue
            start = max(entry.offset, offset)
            end = min(entry.offset + entry.length, offset + len(out))
            if start < end:
                with self._explained():
                    self._open(file).fill(entry.key, start - entry.offset, out[start - offset : end - offset])

    def _fill_from_runs(self, entry: Entry, runs: Runs, file: str, offset: int, out: Tensor) -> None:
        first = runs.local_index(entry.offset)
        start = max(first, runs.local_index(offset))
        end = min(first + entry.length, runs.local_index(offset + len(out)))
        if start >= end:
            return
        values = out.new_empty(end - start)
        with self._explained():
            self._open(file).fill(entry.key, start - first, values)
        for in_part, in_whole in runs.pairs(values, start, out, offset):
            in_whole.copy_(in_part)

    def of_kind(self, kind: str) -> WeightSource:
        """The source of a moment, or of the moving average."""
        return _OfKind(self, kind)

    def stored_bytes(self, name: str, kind: str) -> Tensor:
        """An entry of bytes, which is empty if there is none."""
        lengths = (entry.length for entry, _ in self._index[kind, self.stored_name(name)])
        raw = torch.zeros(max(lengths, default=0), dtype=torch.uint8, device="cpu")
        self.fill(name, 0, raw, kind)
        return raw

    def use_average(self) -> None:
        """From now on, reads the moving average in place of the weights that train."""
        for (kind, name), entries in list(self._index.items()):
            if kind == AVERAGE:
                self._index[WEIGHTS, name] = entries

    def whole(self, name: str, kind: str = WEIGHTS) -> Tensor:
        stored = self.manifest.tensors[self.stored_name(name)]
        flat = torch.zeros(math.prod(stored.shape), dtype=getattr(torch, stored.dtype), device="cpu")
        self.fill(name, 0, flat, kind)
        return flat.view(stored.shape)


@dataclass(frozen=True)
class _OfKind:
    reader: Reader
    kind: str

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        self.reader.fill(name, offset, out, self.kind)
