"""Building a user's task, model and strategies, and checking that they have what gacc needs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from gacc.launcher import order, run_layout
from gacc.launcher.config import plugins
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.model import modes
from gacc.launcher.samples import seed_generators
from gacc.launcher.task import Split, Task, has_method

_NEEDS = {
    "task": ("model", "dataset", "collate", "count", "loss"),
    "accumulation": ("split",),
    "bucket": ("group",),
    "sharding": ("build",),
    "optimizer": ("moments", "step"),
    "schedule": ("rate",),
    "pipeline": ("order",),
    "scaler": ("scale", "update"),
    "logger": ("open", "write", "close"),
}


def plug(config: Config, name: str, **context: Any) -> Any:
    slot = getattr(config, name)
    made = plugins.build(slot, name, **context)
    if missing := [member for member in _NEEDS[name] if not hasattr(made, member)]:
        raise InputError(
            f"{name}._target_={slot.target} has no {', '.join(missing)}. It needs: {', '.join(_NEEDS[name])}."
        )
    return made


def _init_run(config: Config) -> Path | None:
    """The run folder that `checkpoint.init_from` names, or names a checkpoint of."""
    if config.checkpoint.init_from is None:
        return None
    path = Path(config.checkpoint.init_from)
    return path if run_layout.checkpoints(path) else run_layout.run_of(path)


def make_task(config: Config) -> Task:
    seed_generators(order.seed_of(config.seed))
    task: Task = plug(config, "task", run_dir=config.run.dir and Path(config.run.dir), init_run=_init_run(config))
    if shadowed := [name for name in ("model", "dataset") if not has_method(task, name)]:
        raise InputError(
            f"The task's `{shadowed[0]}` must be a method, and is of type {type(getattr(task, shadowed[0])).__name__}. "
            "Give that attribute another name."
        )
    return task


def make_model(config: Config, task: Task) -> nn.Module:
    """Seeded on its own, so the first weights do not depend on what the task drew before."""
    seed_generators(config.seed % 2**32)
    try:
        model = modes.for_training(task.model)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise InputError(
            "The model does not fit in this machine's memory, where each rank first builds it whole. Use a smaller one."
        ) from None
    if not isinstance(model, nn.Module):
        raise InputError(f"The task's model() returned {type(model).__name__}. Return a torch.nn.Module.")
    return model


def _is_indexed(samples: object) -> bool:
    if isinstance(samples, Mapping):
        return not samples or 0 in samples
    index = getattr(type(samples), "__getitem__", None)
    return hasattr(samples, "__len__") and index not in (None, Dataset.__getitem__)  # The base class's only raises.


def dataset(task: Task, name: Split) -> Sequence[Any] | None:
    samples = task.dataset(name)
    if samples is not None and not _is_indexed(samples):
        raise InputError(
            f"The task's dataset({name!r}) is a {type(samples).__name__}. It needs len() and [i], with i from 0."
        )
    return samples if samples is not None and len(samples) else None
