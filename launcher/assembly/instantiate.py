"""Building a user's task, model and strategies, and checking that they have what gacc needs."""

from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from gacc.launcher.config import plugins
from gacc.launcher.config.nodes import Slot
from gacc.launcher.config.schema import Config, Lora
from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.stream import Stream
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.model import borrowed, lora, meta, modes
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.model.first_weights import FirstWeights, Start
from gacc.launcher.task import Split, Task, has_method, takes

_NEEDS = {
    "task": ("model", "dataset", "collate", "count"),
    "accumulation": ("split",),
    "bucket": ("group",),
    "sharding": ("build",),
    "optimizer": ("moments", "step"),
    "schedule": ("rate",),
    "pipeline": ("order",),
    "scaler": ("scale", "update"),
    "logger": ("open", "write", "close"),
}


def instantiate(slot: Slot, name: str, **context: Any) -> Any:
    """Builds the class that the config's section `name` names, and checks that it has its protocol's members."""
    made = plugins.build(slot, name, **context)
    if missing := [member for member in _NEEDS[name] if not hasattr(made, member)]:
        raise InputError(
            f"{name}._target_={slot.target} has no {', '.join(missing)}. It needs: {', '.join(_NEEDS[name])}."
        )
    return made


def make_task(config: Config) -> Task:
    seed_generators(order.seed_of(config.seed))
    run_dir, start = config.run.dir, config.checkpoint.branch_from or config.checkpoint.init_from
    init_run = start and run_folder.named_by(Path(start))
    task: Task = instantiate(config.task, "task", run_dir=run_dir and Path(run_dir), init_run=init_run)
    if shadowed := [name for name in ("model", "dataset") if not has_method(task, name)]:
        raise InputError(
            f"The task's `{shadowed[0]}` must be a method, and is of type {type(getattr(task, shadowed[0])).__name__}. "
            "Give that attribute another name."
        )
    _check_loss(task, config.task.target)
    return task


def _check_loss(task: Task, target: str) -> None:
    """Requires `loss`, or else `encode` and `batch_loss`. Beside `loss`, an `encode` is a helper of the task's own."""
    if has_method(task, "loss"):
        if takes(task, "batch_loss", 1):
            raise InputError(
                f"task._target_={target} has both `loss` and `batch_loss`. Keep `loss` if each sample's terms are its "
                "own, or `encode` and `batch_loss` if they need the other samples."
            )
        return
    pair = {"encode(model, batch)": takes(task, "encode", 2), "batch_loss(outputs)": takes(task, "batch_loss", 1)}
    if not any(pair.values()):
        raise InputError(f"task._target_={target} has no loss. It needs `loss`, or `encode` and `batch_loss`.")
    if not all(pair.values()):
        missing, present = sorted(pair, key=pair.__getitem__)
        raise InputError(f"task._target_={target} has {present}, and no {missing}. It needs both, or `loss`.")


def describe_model(task: Task, seed: int) -> nn.Module:
    """Builds the task's model under a seed of its own. With `initialise`, its parameters are on the meta device."""
    seed_generators(seed % 2**32)
    try:
        with meta.deferring(meta.defers(task)):
            model = borrowed.model_of(task)
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            fix = "" if meta.defers(task) else ", or give the task `initialise`, so that no rank builds it whole"
            raise InputError(f"The model does not fit in this machine's memory. Use a smaller one{fix}.") from None
        if meta.defers(task) and "meta" in str(error).lower():
            raise InputError(
                f"The task has `initialise`, so its model() runs with parameters on the meta device, and that failed: "
                f"{str(error).splitlines()[0].rstrip('.')}. Do not move the model, or load or read its weights there."
            ) from None
        raise
    if not isinstance(model, nn.Module):
        raise InputError(f"The task's model() returned {type(model).__name__}. Return a torch.nn.Module.")
    modes.set_training_modes(model)
    return model


def first_weights(task: Any, model: nn.Module, seed: int) -> FirstWeights:
    """The source of the model's meta parameters. Every rank checks all of them, whichever it will hold."""
    tensors = dict(model.named_buffers()) | ({} if meta.defers(task) else dict(model.named_parameters()))
    if empty := next((name for name, tensor in tensors.items() if tensor.is_meta), None):
        raise InputError(
            f"The task's model() leaves {empty} on the meta device, with no values. Only parameters may be there, "
            "in a task with `initialise(name, shape)`."
        )
    own = set(map(id, model.parameters()))
    for name, kept in getattr(task, "__dict__", {}).items() if meta.defers(task) else ():
        if isinstance(kept, nn.Module) and any(p.is_meta and id(p) not in own for p in kept.parameters()):
            raise InputError(
                f"The task's {name} was built in model(), so its parameters are on the meta device, and it is not "
                "part of the model, so nothing fills them. Make it a part, or build it outside model()."
            )
    adapted = bool(lora.adapted_layers(model))

    def start(name: str, shape: tuple[int, ...]) -> Start:
        return (lora.start if adapted and lora.is_adapter(name) else task.initialise)(name, shape)

    source = FirstWeights(start, model, seed % 2**32)
    for name in source.shapes:
        source.start(name)
    return source


def make_model(task: Task, seed: int, adapters: Lora | None = None, rows: TokenRows | None = None) -> nn.Module:
    """The task's whole model, with its first weights."""
    model = describe_model(task, seed)
    lora.adapt(task, model, adapters or Lora(), seed, rows)
    return meta.materialise(model, first_weights(task, model, seed))


def make_task_read_only(config: Config) -> Task:
    """Builds the task without making a run folder. A run that has weights still lends it what that has kept.

    So does the trunk of a branch, but only to the shipped tasks, which are known to write nothing there.
    """
    own, trunk = config.run.dir and Path(config.run.dir), config.checkpoint.branch_from
    if trunk and config.task.target.startswith("gacc.") and not (own and run_folder.checkpoints(own)):
        return make_task(config.in_folder(run_folder.named_by(Path(trunk))))
    return make_task(config if own and run_folder.checkpoints(own) else config.in_folder(None))


def _is_indexed(samples: object) -> bool:
    if isinstance(samples, Mapping):
        return not samples or 0 in samples
    index = getattr(type(samples), "__getitem__", None)
    return hasattr(samples, "__len__") and index not in (None, Dataset.__getitem__)  # The base class's only raises.


def _indexed(samples: Any, name: Split, alternative: str) -> Sequence[Any] | None:
    if samples is not None and not _is_indexed(samples):
        raise InputError(
            f"The task's dataset({name!r}) is a {type(samples).__name__}. It needs len() and [i], with i from 0"
            f"{alternative}."
        )
    return samples if samples is not None and len(samples) else None


def eval_samples(task: Task) -> Sequence[Any] | None:
    return _indexed(task.dataset("eval"), "eval", ". Only the training set may be a stream: put this one in a list")


def training_samples(task: Task, config: Config) -> Any:
    """The training set: a sequence, or a `Stream` of one that can only be iterated."""
    found: Any = task.dataset("train")
    if isinstance(found, Iterable) and not (_is_indexed(found) or isinstance(found, Mapping | Set | DataLoader)):
        if config.train.steps is None:
            raise InputError("The task's dataset('train') is a stream, which has no epochs. Set train.steps.")
        borrowed.afterwards((stream := Stream(found, config.seed)).rewind)
        return stream
    if (samples := _indexed(found, "train", ", or to be a stream of single samples in a fixed order")) is None:
        raise InputError("The task's dataset('train') has no samples.")
    return samples


def size_of(samples: Any) -> int | None:
    """The length of a training set. None for a stream."""
    return None if isinstance(samples, Stream) else len(samples)
