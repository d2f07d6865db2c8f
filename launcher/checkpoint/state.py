"""A rank's tensors by name and offset, which is all that a checkpoint knows of them."""

import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.assemble import Job
from gacc.launcher.checkpoint import meaning
from gacc.launcher.checkpoint.manifest import WEIGHTS, Entry, Stored
from gacc.launcher.checkpoint.parts import Reader, can_store
from gacc.launcher.engine.interface import local_part
from gacc.launcher.errors import InputError

log = logging.getLogger(__name__)

EXTRA = "_extra_state"
"""What `state_dict()` calls a module's `get_extra_state()`. It is stored as the bytes of `torch.save`."""


@dataclass
class Contents:
    """This rank's `state_dict()`."""

    tensors: dict[str, Stored]
    aliases: dict[str, str]
    untrained: dict[str, Tensor]
    """Frozen parameters and buffers."""


def _as_bytes(value: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def contents(job: Job) -> Contents:
    model = job.root.model
    found = Contents({}, {}, {})
    names = {id(p): name for name, p in model.named_parameters()}
    for name, value in model.state_dict(keep_vars=True).items():
        tensor = _as_bytes(value) if name.endswith(EXTRA) else value
        own = name if tensor is not value else names.setdefault(id(value), name)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not can_store(tensor.dtype):
            raise InputError(f"The model's {name} cannot be saved: it is not a dense tensor of an ordinary dtype.")
        if own != name:
            found.aliases[name] = own
        trained = own in job.loop.shard.rules
        dtype = torch.float32 if trained else tensor.dtype
        found.tensors[own] = Stored(shape=tuple(tensor.shape), dtype=str(dtype).removeprefix("torch."))
        if not trained:
            found.untrained[own] = tensor
    return found


def share(job: Job, own: Contents) -> Iterator[tuple[Entry, Tensor]]:
    """What this rank writes. Ranks that hold the same tensors take them in turn."""
    data, group = job.mesh.data(), job.loop.engine.group
    copy, copies = data.rank // group.size, data.size // group.size
    for piece in job.loop.shard.pieces[copy::copies]:
        for kind, tensor in {WEIGHTS: piece.master, **piece.moments}.items():
            yield Entry(kind, piece.name, piece.offset, len(tensor)), tensor
    for index, (name, tensor) in enumerate(own.untrained.items()):
        offset, part = local_part(tensor)
        sharded = hasattr(tensor, "device_mesh")
        if len(part) and (copy == 0 if sharded else data.rank == (0 if name.endswith(EXTRA) else index % data.size)):
            yield Entry(WEIGHTS, name, offset, len(part)), part


def _compare(job: Job, own: Contents, reader: Reader, exact: bool) -> None:
    shapes = {name: s.shape for part in job.mesh.world.gather(own.tensors) for name, s in part.items()}
    for name, shape in shapes.items():
        if not name.endswith(EXTRA) and (saved := reader.shape(name)) not in (None, shape):
            raise InputError(f"{name} has the shape {saved} in {reader.folder}, and {shape} in this model.")
    new = [name for name in shapes if reader.shape(name) is None]
    gone = sorted(set(reader.manifest.tensors) - set(map(reader.stored_name, shapes)))
    for names, problem in ((new, "has no {}, which this model has"), (gone, "has {}, which this model lacks")):
        if names:
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            message = f"{reader.folder} {problem.format(listed)}."
            if exact or len(new) == len(shapes):
                raise InputError(f"{message} Use the model that it was saved with.")
            log.warning(message)


@torch.no_grad()
def load(job: Job, reader: Reader, moments: bool, exact: bool) -> None:
    """Unless `exact`, tensors that only one side has are pointed out and left alone."""
    meaning.require_same(job.root.task, reader)
    own = contents(job)
    _compare(job, own, reader, exact)
    engine, shard = job.loop.engine, job.loop.shard
    for piece in shard.pieces:
        for kind, tensor in {WEIGHTS: piece.master, **(piece.moments if moments else {})}.items():
            reader.fill(tensor, kind, piece.name, piece.offset)
    for name, tensor in own.untrained.items():
        if reader.shape(name) is None:
            continue
        if name.endswith(EXTRA):
            state = torch.load(io.BytesIO(reader.whole(name).numpy().tobytes()), "cpu", weights_only=True)
            job.root.model.get_submodule(name.rpartition(".")[0]).set_extra_state(state)
        elif tensor.is_contiguous():
            offset, part = local_part(tensor)
            reader.fill(part, WEIGHTS, name, offset)
        else:
            tensor.copy_(reader.whole(name))
    job.mesh.world.gather(None)  # Ranks read at different speeds, and only this wait has no short time-out.
    shard.write_weights()
    engine.publish()
