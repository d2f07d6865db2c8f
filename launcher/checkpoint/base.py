"""Where a LoRA checkpoint's base model is, and whether it is still the same.

The base is the task's first weights, so it is never written. Only one that came from `checkpoint.init_from` is
kept, once, in the run folder, since the other run may prune that checkpoint.
"""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gacc.launcher.checkpoint import directory, manifest
from gacc.launcher.checkpoint.lazy_state import WHOLE, LazyState, LazyTensor
from gacc.launcher.checkpoint.manifest import Adapter, Manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.tensor_file import TensorFile
from gacc.launcher.config import saved as saved_config
from gacc.launcher.config.schema import TASK_SETTINGS
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.model.first_weights import WeightSource


class KeptBase:
    """The frozen weights that a run folder keeps."""

    def __init__(self, checkpoint: Path) -> None:
        run = run_folder.run_of(checkpoint) or checkpoint
        self._path = run / run_folder.BASE / WHOLE
        with self._explained():
            self._file = TensorFile(self._path)

    def __contains__(self, name: str) -> bool:
        return name in self._file.shapes

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._file.shapes.get(name)

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        if name in self:
            with self._explained():
                self._file.fill(name, offset, out)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, KeyError, MemoryError, OverflowError):
            raise InputError(f"{self._path} holds this run's frozen weights, and cannot be read. Restore it.") from None


Base = KeptBase | Reader
"""Frozen weights that take the place of the task's own."""


class Overlaid:
    """The weights of `base`, and where that has none, those `beneath`."""

    def __init__(self, base: Base | None, beneath: WeightSource) -> None:
        self._base = base
        self._beneath = beneath

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        if self._base is not None and name in self._base:
            self._base.fill(name, offset, out)
        else:
            self._beneath.fill(name, offset, out)


def of(reader: Reader | None) -> Base | None:
    """The base of a LoRA run that goes on or starts from a checkpoint. None for the task's first weights."""
    if reader is None or reader.manifest.lora is None:
        return reader
    return KeptBase(reader.folder) if reader.manifest.lora.base_is_kept else None


def keep(base: Base, names: Collection[str], run: Path) -> None:
    """Writes a new run's base into its folder, a tensor at a time, in place of any from an earlier start."""

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, device="cpu")
        base.fill(name, 0, values.view(-1))
        return values

    tensors = {}
    for name in names:
        shape = base.shape(name)
        if shape is not None:
            tensors[name] = LazyTensor(torch.empty(shape, device="meta"), partial(read, name, shape))
    folder = run / run_folder.BASE
    try:
        LazyState(tensors, shard_bytes=2**63).save(folder)
        for path in (folder / WHOLE, folder):
            directory.sync(path)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Make room, or move the run.") from None


def is_needed_by(run: Path) -> bool:
    """Whether a run's checkpoints are useless without the task's first weights."""
    for checkpoint in run_folder.checkpoints(run):
        with contextlib.suppress(manifest.Damaged):
            return manifest.read(checkpoint).needs_first_weights
    return False


def changed(reader: Reader, names: Collection[str]) -> InputError:
    """The error for frozen tensors that are not those that the checkpoint's adapter was trained on."""
    more = f" and {len(names) - 1:,} more tensors differ" if len(names) > 1 else " differs"
    return InputError(
        f"The base model has changed since {reader.folder} was saved: {next(iter(names))}{more}. The adapter fits only "
        f"the weights that it was trained on. Restore {_source(reader.manifest)}, or start anew in another run.dir."
    )


def _source(saved: Manifest) -> str:
    """Where a LoRA checkpoint's base comes from, in words."""
    if not saved.needs_first_weights:
        return f"the run's {run_folder.BASE}/"
    key = TASK_SETTINGS.start_keys[0]
    if named := saved_config.value(saved.config, key):
        return f"the files of {key}={named}"
    return "the task's first weights and the seed"


def require_same(own: Adapter | None, reader: Reader, exact: bool) -> None:
    """Refuses a checkpoint whose adapters would mean something else here. Unless `exact`, it need have none."""
    saved = reader.manifest.lora
    where = reader.folder
    if saved is None:
        if own is not None and exact:
            raise InputError(
                f"{where} was trained without LoRA. Set lora.rank=null, or start a new run from it with "
                "checkpoint.init_from and another run.dir."
            )
        return
    if own is None:
        raise InputError(
            f"{where} holds only a LoRA adapter. Set lora.rank={saved.rank} and its other lora keys, or start from "
            "the merged weights that `gacc export` writes."
        )
    for key, before, now in (("rank", saved.rank, own.rank), ("alpha", saved.alpha, own.alpha)):
        if before != now:
            raise InputError(f"The adapter in {where} is for lora.{key}={before:g}, not {now:g}. Change it back.")
    if saved.rslora != own.rslora:
        raise InputError(f"The adapter in {where} is for lora.rslora={str(saved.rslora).lower()}. Change it back.")
    if exact and bool(saved.quantised) != bool(own.quantised):
        setting = "nf4" if saved.quantised else "null"
        raise InputError(
            f"The adapter in {where} was trained with lora.quantize={setting}, and would give other results now. "
            "Change it back, or start a new run from it with checkpoint.init_from and another run.dir."
        )
    if odd := set(saved.also_trained) ^ set(own.also_trained):
        raise InputError(f"lora.also_train is not that of {where}: only one of them trains {min(odd)}. Change it back.")
    if others := [name for name, digest in saved.base.items() if own.base.get(name, digest) != digest]:
        raise changed(reader, others)
