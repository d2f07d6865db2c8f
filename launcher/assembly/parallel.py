"""Applying `parallel.context`, `parallel.tensor` and `parallel.expert` to a task's model."""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from gacc.launcher.config.schema import Config
from gacc.launcher.engine.interface import Setup
from gacc.launcher.errors import InputError
from gacc.launcher.io.text import divisors, set_to_divisor
from gacc.launcher.model import placements
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.task import Divisible, has_batch_loss
from gacc.launcher.task.abilities import Parallelises, supports

_SPLITS = {"context": "each row's tokens", "tensor": "the matrices and the vocabulary", "expert": "the experts"}


def checked_sizes(config: Config, ranks: int | None, task: object, model: nn.Module) -> dict[str, int]:
    """Refuses sizes that the model cannot be split by, and names those that it can. Call it before the split.

    It returns, for each axis, the number that its size must divide. That of `context` is for its product with `tensor`.
    """
    settings = config.parallel
    found = _divisible(task, model)
    largest = {axis: 1 if isinstance(own, str) else math.gcd(*own.values()) for axis, own in found._asdict().items()}
    for axis, size in settings:
        counts = getattr(found, axis)
        if size > 1 and isinstance(counts, str):
            raise InputError(f"parallel.{axis}={size} cannot split this run: {counts}, or use sharding.stage=3.")
    _require(config, ranks, "tensor", found.tensor)
    _require(config, ranks, "expert", found.expert)
    heads = found.context
    if settings.tensor > 1 and not isinstance(heads, str):
        left = f"that parallel.tensor={settings.tensor} leaves on a rank"
        heads = {f"{name} {left}": count // settings.tensor for name, count in heads.items()}
    _require(config, ranks, "context", heads)
    return largest


def _divisible(task: object, model: nn.Module) -> Divisible:
    if supports(task, Parallelises) and not has_batch_loss(task):
        return task.divisible(model)
    return Divisible.by_none(
        f"{type(task).__name__} has a model or a loss of its own, which may need whole rows and weights. Write an "
        "objective of a shipped task (docs/objectives.md)"
    )


def _require(config: Config, ranks: int | None, axis: str, counts: Mapping[str, int] | str) -> None:
    if isinstance(counts, str):
        return
    key = f"parallel.{axis}"
    size = getattr(config.parallel, axis)
    for name, count in counts.items():
        if count % size:
            largest = math.gcd(*counts.values())
            advice = f"The model allows {divisors(largest)}"
            if ranks is not None:
                usable = math.gcd(largest, _room(config, ranks, axis))
                advice += f". With {ranks} ranks, {set_to_divisor(key, usable)}"
            raise InputError(f"{key}={size} does not divide the {count:,} {name}. {advice}.")


def _room(config: Config, ranks: int, axis: str) -> int:
    """The number that an axis's size must divide for the ranks to suffice, beside the other axes."""
    if axis == "tensor":
        return ranks * config.parallel.tensor // config.fewest_ranks
    return config.sharding_ranks(ranks)


def split(whole: Setup) -> dict[str, str]:
    """Leaves the model with this rank's parts, and with their exchanges. Returns the summary's line."""
    settings = whole.config.parallel
    task = whole.root.task
    if not settings.in_use:
        return {}
    assert supports(task, Parallelises)
    groups = Groups(whole.mesh)
    groups.attach(whole.root.model)
    notes = task.parallelise(whole.root.model, groups)
    parts = [f"{size} ranks split {_SPLITS[axis]}" for axis, size in settings if size > 1]
    return {"parallel": "; ".join([*parts, *notes])}


def placed(setup: Setup) -> Setup:
    """The setup of a model that has been split, with each tensor's placement."""
    found = placements.of(setup.root.model)
    return replace(setup, tensors=[replace(tensor, placement=found.get(tensor.name)) for tensor in setup.tensors])
