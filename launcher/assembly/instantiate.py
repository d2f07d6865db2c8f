"""Building a user's task, model and strategies, and checking that they have what gacc needs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gacc.launcher.assembly import teachers
from gacc.launcher.config import plugins
from gacc.launcher.config.nodes import Slot
from gacc.launcher.config.schema import Config, Lora
from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.model import (
    blocks,
    borrowed,
    experts,
    frozen_teacher,
    lora,
    meta,
    modes,
    peft_start,
    peft_weights,
    quantised,
    quantised_choice,
)
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.model.first_weights import FirstWeights, Start
from gacc.launcher.task import Task, has_method, takes
from gacc.launcher.task.abilities import supports, traits
from gacc.launcher.task.comparing import HasTeacher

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
    missing = [member for member in _NEEDS[name] if not hasattr(made, member)]
    if missing:
        raise InputError(
            f"{name}._target_={slot.target} has no {', '.join(missing)}. It needs: {', '.join(_NEEDS[name])}."
        )
    return made


def make_task(config: Config) -> Task:
    seed_generators(order.seed_of(config.seed))
    run_dir = Path(config.run.dir) if config.run.dir else None
    start = config.checkpoint.branch_from or config.checkpoint.init_from
    init_run = run_folder.named_by(Path(start)) if start else None
    task: Task = instantiate(config.task, "task", run_dir=run_dir, init_run=init_run)
    for name in ("model", "dataset"):
        if not has_method(task, name):
            raise InputError(
                f"The task's `{name}` must be a method, and is of type {type(getattr(task, name)).__name__}. "
                "Give that attribute another name."
            )
    _check_loss(task, config.task.target)
    if getattr(config.model, "adapter", None) and not supports(task, peft_start.StartsFromAdapter):
        raise InputError(f"task._target_={config.task.target} cannot start from an adapter. Name the merged model.")
    return task


def make_task_read_only(config: Config) -> Task:
    """Builds the task without making a run folder.

    A run that has checkpoints still gives the task its folder, which may hold a tokenizer. So does the trunk of a
    branch, but only for a task on gacc's text: any other has no use for it, and its constructor might write there.
    """
    if config.run.dir and run_folder.checkpoints(Path(config.run.dir)):
        return make_task(config)
    trunk = config.checkpoint.branch_from
    if trunk and config.task_takes_text():
        return make_task(config.in_folder(run_folder.named_by(Path(trunk))))
    return make_task(config.in_folder(None))


def _check_loss(task: Task, target: str) -> None:
    """Requires `loss`, or else `encode` and `batch_loss`. Beside `loss`, an `encode` is a helper of the task's own."""
    if has_method(task, "loss"):
        if takes(task, "batch_loss", 1):
            raise InputError(
                f"task._target_={target} has both `loss` and `batch_loss`. Keep `loss` if each sample's terms are its "
                "own, or `encode` and `batch_loss` if they need the other samples."
            )
        return
    has_encode = takes(task, "encode", 2)
    has_batch_loss = takes(task, "batch_loss", 1)
    if has_encode and has_batch_loss:
        return
    if not has_encode and not has_batch_loss:
        raise InputError(f"task._target_={target} has no loss. It needs `loss`, or `encode` and `batch_loss`.")
    present = "encode(model, batch)" if has_encode else "batch_loss(outputs)"
    missing = "batch_loss(outputs)" if has_encode else "encode(model, batch)"
    raise InputError(f"task._target_={target} has {present}, and no {missing}. It needs both, or `loss`.")


def describe_model(task: Task, seed: int, example: teachers.Example | None = None) -> nn.Module:
    """The task's model, in the modes that it trains in. `example` is needed to find a teacher that is not frozen."""
    model = _build_model(task, seed)
    found = teachers.Findings([]) if example is None else teachers.find(task, model, example)
    if found.changed_weights:
        del model  # First, so that two are never held.
        model = _build_model(task, seed)
    if adapter := peft_start.of(task):
        peft_weights.replace_in_base(model, adapter)
    experts.route_in_fp32(model)
    modes.set_training_modes(model, [model.get_submodule(name) for name in found.teachers])
    if traits(task).trains_in_eval_mode:
        model.eval()
    return model


def add_teacher(task: Task, model: nn.Module, is_blank: bool = False) -> None:
    """Makes the task's teacher, if it has one, a frozen part of the model."""
    if supports(task, HasTeacher):
        with meta.deferring(meta.defers(task) and not is_blank):
            teacher = task.teacher_model(is_blank)
        experts.route_in_fp32(teacher)
        frozen_teacher.attach(model, teacher)


def _build_model(task: Task, seed: int) -> nn.Module:
    """Builds the task's model under a seed of its own. With `initialise`, its parameters are on the meta device."""
    seed_generators(seed % 2**32)
    defers = meta.defers(task)
    try:
        with meta.deferring(defers):
            model = borrowed.model_of(task)
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            fix = "" if defers else ", or give the task `initialise`, so that no rank builds it whole"
            raise InputError(f"The model does not fit in this machine's memory. Use a smaller one{fix}.") from None
        if defers and "meta" in str(error).lower():
            raise InputError(
                f"The task has `initialise`, so its model() runs with parameters on the meta device, and that failed: "
                f"{str(error).splitlines()[0].rstrip('.')}. Do not move the model, or load or read its weights there."
            ) from None
        raise
    if not isinstance(model, nn.Module):
        raise InputError(f"The task's model() returned {type(model).__name__}. Return a torch.nn.Module.")
    return model


def first_weights(task: Task, model: nn.Module, seed: int) -> FirstWeights:
    """The source of the model's meta parameters. Every rank checks all of them, whichever it will hold."""
    _require_values(model.named_buffers())
    if not meta.defers(task):
        _require_values(model.named_parameters())
        return FirstWeights(lambda name, shape: 0.0, model, 0)  # No parameter is left for it to fill.
    _require_no_meta_module_beside(model, task)
    initialise = task.initialise
    has_adapters = lora.has_adapters(model)

    def start(name: str, shape: tuple[int, ...]) -> Start:
        if has_adapters and lora.is_adapter(name):
            return lora.start(name, shape)
        values: Start = initialise(name, shape)
        return values

    adapter = peft_start.of(task)
    with_adapter = start if adapter is None else peft_weights.initialiser(model, adapter, start)
    source = FirstWeights(with_adapter, model, seed % 2**32)
    for name in source.shapes:
        source.start(name)
    return source


def _require_values(tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if tensor.is_meta:
            raise InputError(
                f"The task's model() leaves {name} on the meta device, with no values. Only parameters may be there, "
                "in a task with `initialise(name, shape)`."
            )


def _require_no_meta_module_beside(model: nn.Module, task: object) -> None:
    in_model = set(model.parameters())
    for name, kept in getattr(task, "__dict__", {}).items():
        if isinstance(kept, nn.Module) and any(p.is_meta and p not in in_model for p in kept.parameters()):
            raise InputError(
                f"The task's {name} was built in model(), so its parameters are on the meta device, and it is not "
                "part of the model, so nothing fills them. Make it a part, or build it outside model()."
            )


def make_model(
    task: Task,
    seed: int,
    adapters: Lora | None = None,
    rows: TokenRows | None = None,
    example: teachers.Example | None = None,
    with_experts: bool = True,
) -> nn.Module:
    """The task's whole model, with its first weights. Under `lora.quantize` those are floats with NF4's values."""
    adapters = adapters or Lora()
    model = describe_model(task, seed, example)
    lora.adapt(task, model, adapters, seed, rows, with_experts)
    add_teacher(task, model)
    meta.materialise(model, first_weights(task, model, seed))
    if adapters.quantize:
        named = dict(model.named_parameters())
        transposes = quantised.transposed(model)
        for name in quantised_choice.choose(model, blocks.find(task, model)):
            quantised.round_(named[name].data, name in transposes)
    return model
