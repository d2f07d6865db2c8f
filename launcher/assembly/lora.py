"""A LoRA job: adding its adapters, and reading and identifying its base model."""

import math
from collections.abc import Callable, Collection
from functools import cached_property

import torch
from torch import Tensor, nn

from gacc.launcher.assembly import token_rows as row_choice
from gacc.launcher.assembly.instantiate import describe_model, first_weights
from gacc.launcher.checkpoint import base as bases
from gacc.launcher.checkpoint.manifest import Adapter
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.config import schema
from gacc.launcher.engine.interface import Setup, local_part
from gacc.launcher.errors import InputError
from gacc.launcher.model import (
    expert_adapters,
    experts,
    frozen,
    frozen_teacher,
    lora,
    peft_start,
    placements,
    quantised,
    quantised_choice,
    token_rows,
)
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.launcher.model.first_weights import FirstWeights, WeightSource
from gacc.launcher.model.linear_layers import is_transposed
from gacc.launcher.model.quantising import Quantising
from gacc.launcher.task import Task, Vocabulary
from gacc.launcher.task.abilities import HasVocabulary, supports, traits
from gacc.launcher.task.comparing import HasTeacher

_SHOWN = 12
"""The most kinds of layer that the summary names."""


def add_adapters(
    config: schema.Config,
    task: Task,
    model: nn.Module,
    saved: Adapter | None,
    choose_rows: Callable[[Vocabulary | None], TokenRows | None] | None = None,
    is_decided: bool = True,
) -> dict[str, str]:
    """Freezes the model and adds the adapters, if LoRA is on. Returns the summary's lines on them.

    `saved` is the adapter of a checkpoint that is to be loaded. The token rows that train are those that `choose_rows`
    returns, or without it the saved ones. In a plan they are not `is_decided`, since only the base's weights can tell.
    """
    if config.lora.rank is None:
        return {}
    start = peft_start.of(task)
    if config.lora.dropout and traits(task).trains_in_eval_mode and start is None:
        raise InputError(f"lora.dropout={config.lora.dropout:g} is set, and this task has dropout off. Leave it out.")
    stored_rows = saved.token_rows if saved else None
    vocabulary = None
    with frozen_teacher.left_out(model):
        if (choose_rows or stored_rows) and supports(task, HasVocabulary):
            vocabulary = task.vocabulary(model)
        rows = stored_rows if choose_rows is None else choose_rows(vocabulary)
        lora.adapt(task, model, config.lora, config.seed, rows, _with_experts(saved))
        lines = _summary(config.lora, model, saved) | row_choice.summary(vocabulary, model, is_decided)
    return lines if start is None else {"adapter": f"goes on from {start.name}"} | lines


def _with_experts(saved: Adapter | None) -> bool:
    return saved is None or saved.with_experts


def _summary(settings: schema.Lora, model: nn.Module, saved: Adapter | None) -> dict[str, str]:
    layers = lora.adapted_layers(model)
    stacks = expert_adapters.adapted(model)
    places = [f"{len(layers)} layers ({_kinds(layers)})"] if layers else []
    if stacks:
        places.append(f"{len(stacks)} stacks of experts ({_kinds(stacks)})")
    frozen_count = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    line = f"rank {settings.rank}, alpha {lora.alpha(settings):g}"
    if settings.rslora:
        line += ", rank-stabilised"
    line += f", on {' and '.join(places)}; {frozen_count:,} frozen"
    whole_count = sum(p.numel() for p in _also_trained(model).values())
    if whole_count:
        line += f", and {whole_count:,} that train whole"
    if not _with_experts(saved) and experts.find(model):
        line += "; none on the experts, since the run began before they could have any"
    return {"LoRA": line}


def _kinds(names: Collection[str]) -> str:
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
    return ", ".join(kinds[:_SHOWN])


def flops_in_training(settings: schema.Lora, flops: float) -> float:
    """The FLOPs that remain of a full fine-tune's, since frozen weights get no gradient."""
    return flops * lora.work(settings)


def teacher_flops(task: object, model: nn.Module) -> float:
    """What a teacher adds to the FLOPs of a token."""
    teacher = frozen_teacher.of(model)
    return task.teacher_flops(teacher) if teacher is not None and supports(task, HasTeacher) else 0.0


def to_quantise(whole: Setup, resumed: Adapter | None = None) -> list[str]:
    """The weights that `lora.quantize` takes. A run that goes on keeps those that it began with."""
    if whole.config.lora.quantize is None:
        return []
    model = whole.root.model
    names = quantised_choice.choose(model, whole.blocks)
    of_teacher = [name for name in names if frozen_teacher.owns(name)]
    if resumed is not None and resumed.quantised:
        base = frozen.parameters_of(model)
        return [name for name in resumed.quantised if name in base] + of_teacher
    if whole.config.lora.rank is None:
        names = of_teacher
    if not names:
        raise InputError(
            f"lora.quantize={whole.config.lora.quantize} has nothing to quantise: the model's blocks hold no frozen "
            "linear layer and no stacked experts. Set lora.quantize=null, or take some out of lora.also_train."
        )
    return names


def hold_base(whole: Setup, quantised_names: Collection[str]) -> dict[str, str]:
    """Quantises those weights of a LoRA base or a teacher, and gives their others the run's precision.

    It returns the summary's lines.
    """
    model = whole.root.model
    teacher = frozen_teacher.of(model)
    if whole.config.lora.rank is not None:
        frozen.hold_in(model, whole.root.dtype, quantised_names)
    elif teacher is not None:
        frozen.hold_in(
            teacher, whole.root.dtype, [name.removeprefix(frozen_teacher.PREFIX) for name in quantised_names]
        )
    if not quantised_names:
        return {}
    forms = quantised.forms(model)
    count = sum(math.prod(forms[name].shape) for name in quantised_names)
    mib = sum(model.get_parameter(name).nbytes for name in quantised.part_names(quantised_names)) / 2**20
    title = "teacher's weights" if whole.config.lora.rank is None else "QLoRA"
    return {title: f"NF4 for {count:,} frozen weights, in {len(quantised_names):,} tensors and {mib:,.1f} MiB"}


def quantising(first: FirstWeights, model: nn.Module) -> WeightSource:
    """The source of the meta parameters, once some of them have given way to codes and scales."""
    return Quantising(first, {name: form for name, form in quantised.forms(model).items() if name in first.shapes})


def held_base(adapter: Adapter | None) -> list[str]:
    """The names that a parameter of the base may have in the run's model."""
    if adapter is None:
        return []
    return [*adapter.base, *sorted(quantised.part_names(adapter.quantised))]


def describe_adapter(
    whole: Setup, first: WeightSource, base: bases.Base | None, quantised_names: list[str], saved: Adapter | None
) -> Adapter | None:
    """What a checkpoint is to say of LoRA. It reads the whole base, so call it before that is rounded or split."""
    settings = whole.config.lora
    model = whole.root.model
    if settings.rank is None:
        return None
    quantised_names = [name for name in quantised_names if not frozen_teacher.owns(name)]
    own_base = {name: p for name, p in frozen.parameters_of(model).items() if not frozen_teacher.owns(name)}
    source = bases.Overlaid(base, frozen.BuiltWeights(model, first))
    transposed = [name for name, layer in lora.adapted_layers(model).items() if is_transposed(layer)]
    stacks = expert_adapters.adapted(model)
    transposed += [name + experts.ADAPTERS for name, adapters in stacks.items() if adapters.is_transposed]
    start = peft_start.of(whole.root.task)
    replaced = [] if start is None else [name for name in start.fit(model).whole if name in own_base]
    return Adapter(
        rank=settings.rank,
        alpha=lora.alpha(settings),
        rslora=settings.rslora,
        dropout=settings.dropout,
        transposed=[f"{name}.{lora.DOWN}".lstrip(".") for name in transposed],
        also_trained=list(_also_trained(model)),
        base=frozen.digests(own_base, source, whole.mesh.world),
        base_is_kept=base is not None,
        token_rows=token_rows.of(model),
        quantised=quantised_names,
        quantised_transposes=sorted(quantised.transposed(model).intersection(quantised_names)),
        stacks=list(stacks) if _with_experts(saved) else None,
        replaced=replaced,
    )


def _also_trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad and not lora.is_adapter(name)}


@torch.no_grad()
def fill_frozen(model: nn.Module, base: bases.Base) -> None:
    wholes = Quantising(base, {name: form for name, form in quantised.whole_forms(model).items() if name in base})
    source = placements.Parts(wholes, placements.of(model))
    for name, parameter in frozen.parameters_of(model).items():
        source.fill(name, *local_part(parameter))


class ExportedBase:
    """The base of a LoRA checkpoint, for an export. The task's model is built only once a tensor of it is read."""

    def __init__(self, reader: Reader, task: Callable[[], Task], seed: int) -> None:
        self._reader = reader
        self._make_task = task
        self._seed = seed

    @cached_property
    def _kept(self) -> bases.Base | None:
        return bases.of(self._reader)

    @cached_property
    def _first(self) -> WeightSource:
        task = self._make_task()
        model = describe_model(task, self._seed)
        shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
        saved = self._reader.manifest
        assert saved.lora is not None
        reshaped = [name for name in saved.lora.base if shapes.get(name) != saved.tensors[name].shape]
        if reshaped:
            raise bases.changed(self._reader, reshaped)
        return frozen.BuiltWeights(model, first_weights(task, model, self._seed))

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        if self._kept is not None and name in self._kept:
            self._kept.fill(name, offset, out)
        else:
            self._first.fill(name, offset, out)
