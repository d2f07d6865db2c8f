"""A model's `state_dict()` as a checkpoint names it, and its comparison with a saved one."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.checkpoint import objects
from gacc.launcher.checkpoint.manifest import Stored
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.tensor_file import can_store
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.interface import local_part
from gacc.launcher.errors import InputError
from gacc.launcher.model import frozen_teacher, placements, quantised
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
    forms = quantised.forms(model)
    placed = placements.of(model)
    for name, value in _state(model, forms).items():
        if name.endswith(EXTRA):
            tensor = objects.to_bytes(value)
            own = name
        else:
            tensor = value
            own = names.setdefault(id(value), name)  # A tied tensor is stored once, under its first name.
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not can_store(tensor.dtype):
            raise InputError(f"The model's {name} cannot be saved: it is not a dense tensor of an ordinary dtype.")
        if own != name:
            found.aliases[name] = own
        trained = own in trainable
        dtype = torch.float32 if trained else tensor.dtype
        shape = placed[name].shape if name in placed else tuple(tensor.shape)
        found.tensors[own] = Stored(shape=shape, dtype=str(dtype).removeprefix("torch."))
        if not trained and name not in forms:
            found.untrained[own] = tensor
    return found


def _state(model: nn.Module, forms: Mapping[str, quantised.Form]) -> dict[str, Any]:
    """The `state_dict()`, with a meta tensor in the place of each quantised weight's codes and scales.

    A teacher is no part of it.
    """
    parts = quantised.part_names(forms)
    stand_ins: dict[int, Tensor] = {}
    state = {}
    with frozen_teacher.left_out(model):
        own = model.state_dict(keep_vars=True)
    for name, value in own.items():
        if name not in parts:
            state[name] = value
        elif name.endswith(quantised.CODES):
            weight = name.removesuffix(quantised.CODES)
            like = torch.empty(forms[weight].shape, dtype=forms[weight].dtype, device="meta")
            state[weight] = stand_ins.setdefault(id(value), like)
    return state


def compare(world: World, own: Contents, reader: Reader, exact: bool) -> None:
    """Refuses a checkpoint whose shapes differ. A tensor that only one side has is a warning, unless `exact`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for of_rank in world.gather(own.tensors):
        shapes |= {name: stored.shape for name, stored in of_rank.items()}
    for name, shape in shapes.items():
        if name.endswith(EXTRA) or (
            is_rows(name) and not exact
        ):  # A new run may have more token rows than it inherits.
            continue
        saved = reader.shape(name)
        if saved not in (None, shape):
            raise InputError(f"{name} has the shape {saved} in {reader.folder}, and {shape} in this model.")

    new = [name for name in shapes if name not in reader]
    if not exact:
        new = [name for name in new if not _is_added_by_lora(name, reader)]
    gone = sorted(set(reader.manifest.tensors) - set(map(reader.stored_name, shapes)))
    problems = []
    if new:
        problems.append(f"{reader.folder} has no {_first_few(new)}, which this model has.")
    if gone:
        problems.append(f"{reader.folder} has {_first_few(gone)}, which this model lacks.")
    for problem in problems:
        if exact or not any(name in reader for name in shapes):
            raise InputError(f"{problem} Use the model that it was saved with.")
        log.warning(problem)


def _is_added_by_lora(name: str, reader: Reader) -> bool:
    """Whether a new LoRA run is expected to have a tensor that the checkpoint which it starts from lacks."""
    return is_rows(name) or (is_adapter(name) and reader.manifest.lora is None)


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


@torch.no_grad()
def load_untrained(model: nn.Module, own: Contents, reader: Reader) -> None:
    """Loads the frozen parameters, buffers and extra state that the checkpoint has."""
    parts = placements.Parts(reader, placements.of(model))
    for name, tensor in own.untrained.items():
        if reader.shape(name) is None:
            continue
        if name.endswith(EXTRA):
            model.get_submodule(name.rpartition(".")[0]).set_extra_state(objects.from_bytes(reader.whole(name)))
        elif tensor.is_contiguous():
            parts.fill(name, *local_part(tensor))
        else:
            tensor.copy_(reader.whole(name))
