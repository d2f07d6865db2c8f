"""The base model of a LoRA job: reading it, and noting what it is."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from gacc.launcher.assembly.instantiate import describe_model, first_weights
from gacc.launcher.checkpoint import base as bases
from gacc.launcher.checkpoint.manifest import Adapter
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.config import schema
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.interface import local_part
from gacc.launcher.model import frozen, lora, token_rows
from gacc.launcher.model.first_weights import WeightSource
from gacc.launcher.task import Task


def describe_adapter(
    settings: schema.Lora, model: nn.Module, first: WeightSource, base: bases.Base | None, world: World
) -> Adapter | None:
    """What a checkpoint is to say of LoRA. It reads the whole base, so call it before that is rounded or split."""
    if settings.rank is None:
        return None
    source = bases.Overlaid(base, frozen.BuiltWeights(model, first))
    layers = lora.adapted_layers(model)
    return Adapter(
        rank=settings.rank,
        alpha=lora.alpha(settings),
        dropout=settings.dropout,
        transposed=[f"{name}.{lora.DOWN}".lstrip(".") for name in layers if lora.is_transposed(layers[name])],
        also_trained=list(_also_trained(model)),
        base=frozen.digests(frozen.parameters_of(model), source, world),
        base_is_kept=base is not None,
        token_rows=token_rows.of(model),
    )


def _also_trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad and not lora.is_adapter(name)}


@torch.no_grad()
def fill_frozen(model: nn.Module, base: WeightSource) -> None:
    for name, parameter in frozen.parameters_of(model).items():
        base.fill(name, *local_part(parameter))


def summary(settings: schema.Lora, model: nn.Module) -> dict[str, str]:
    """The plan's line on LoRA. Call it before the model is split."""
    if settings.rank is None:
        return {}
    layers = lora.adapted_layers(model)
    kinds = ", ".join(list(dict.fromkeys(name.rpartition(".")[2] for name in layers))[:12])
    whole = sum(p.numel() for p in _also_trained(model).values())
    count = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    line = f"rank {settings.rank}, alpha {lora.alpha(settings):g}, on {len(layers)} layers ({kinds}); {count:,} frozen"
    return {"LoRA": line + (f", and {whole:,} that train whole" if whole else "")}


class ExportedBase:
    """The base of a LoRA checkpoint, for an export. The task's model is built only once a tensor of it is read."""

    def __init__(self, reader: Reader, task: Callable[[], Task], seed: int) -> None:
        self._reader, self._task, self._seed = reader, task, seed

    @cached_property
    def _kept(self) -> bases.Base | None:
        return bases.of(self._reader)

    @cached_property
    def _first(self) -> WeightSource:
        model = describe_model(task := self._task(), self._seed)
        shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
        saved = self._reader.manifest
        assert saved.lora is not None
        if others := [name for name in saved.lora.base if shapes.get(name) != saved.tensors[name].shape]:
            raise bases.changed(self._reader, others)
        return frozen.BuiltWeights(model, first_weights(task, model, self._seed))

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        (self._kept if self._kept is not None and name in self._kept else self._first).fill(name, offset, out)
