"""A model's `state_dict()` as a checkpoint names it, and its comparison with a saved one."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gacc.launcher.checkpoint import objects
from gacc.launcher.checkpoint.manifest import Stored
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.tensor_file import can_store
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.interface import local_part
from gacc.launcher.errors import InputError
from gacc.launcher.model.lora import is_adapter
from gacc.launcher.model.token_rows import is_rows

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


def contents(model: nn.Module, trainable: Collection[str]) -> Contents:
    found = Contents({}, {}, {})
    names = {id(p): name for name, p in model.named_parameters()}
    for name, value in model.state_dict(keep_vars=True).items():
        tensor = objects.to_bytes(value) if name.endswith(EXTRA) else value
        own = name if tensor is not value else names.setdefault(id(value), name)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not can_store(tensor.dtype):
            raise InputError(f"The model's {name} cannot be saved: it is not a dense tensor of an ordinary dtype.")
        if own != name:
            found.aliases[name] = own
        trained = own in trainable
        dtype = torch.float32 if trained else tensor.dtype
        found.tensors[own] = Stored(shape=tuple(tensor.shape), dtype=str(dtype).removeprefix("torch."))
        if not trained:
            found.untrained[own] = tensor
    return found


def compare(world: World, own: Contents, reader: Reader, exact: bool) -> None:
    """Refuses a checkpoint whose shapes differ. A tensor that only one side has is a warning, unless `exact`."""
    shapes = {name: s.shape for part in world.gather(own.tensors) for name, s in part.items()}
    for name, shape in shapes.items():
        may_grow = not exact and is_rows(name)  # A new run's tokens follow those that it inherits.
        if not (name.endswith(EXTRA) or may_grow) and (saved := reader.shape(name)) not in (None, shape):
            raise InputError(f"{name} has the shape {saved} in {reader.folder}, and {shape} in this model.")
    adds_lora = reader.manifest.lora is None and not exact
    expected = {name for name in shapes if (adds_lora and is_adapter(name)) or (not exact and is_rows(name))}
    new = [name for name in shapes if name not in reader and name not in expected]
    gone = sorted(set(reader.manifest.tensors) - set(map(reader.stored_name, shapes)))
    for names, problem in ((new, "has no {}, which this model has"), (gone, "has {}, which this model lacks")):
        if names:
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            message = f"{reader.folder} {problem.format(listed)}."
            if exact or not any(name in reader for name in shapes):
                raise InputError(f"{message} Use the model that it was saved with.")
            log.warning(message)


@torch.no_grad()
def load_untrained(model: nn.Module, own: Contents, reader: Reader) -> None:
    """Loads the frozen parameters, buffers and extra state that the checkpoint has."""
    for name, tensor in own.untrained.items():
        if reader.shape(name) is None:
            continue
        if name.endswith(EXTRA):
            model.get_submodule(name.rpartition(".")[0]).set_extra_state(objects.from_bytes(reader.whole(name)))
        elif tensor.is_contiguous():
            reader.fill(name, *local_part(tensor))
        else:
            tensor.copy_(reader.whole(name))
