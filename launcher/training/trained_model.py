"""A checkpoint's model on one device, for `gacc generate` and `gacc chat`. It needs no data and no optimizer."""

from typing import NamedTuple

import torch
from torch import nn

from gacc.launcher.assembly import allocate, lora
from gacc.launcher.assembly.instantiate import describe_model, first_weights
from gacc.launcher.checkpoint import base as bases
from gacc.launcher.checkpoint import signature, tensors
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.io.progress import progress
from gacc.launcher.model import frozen, meta, quantised
from gacc.launcher.model.first_weights import WeightSource
from gacc.launcher.model.lora import adapted_layers, unadapted_class
from gacc.launcher.model.parameters import DTYPES, choose_precision
from gacc.launcher.model.quantising import Quantising
from gacc.launcher.model.root import Root
from gacc.launcher.task import Task
from gacc.launcher.task.abilities import Verifies, supports
from gacc.launcher.task.writing import Streams, TriesCache
from gacc.ops import backends, fused


class TrainedModel(NamedTuple):
    root: Root
    layers: fused.Mode


@torch.no_grad()
def load(config: Config, task: Task, reader: Reader, device: torch.device) -> TrainedModel:
    """Builds the task's model and gives it the checkpoint's weights. A quantised base stays in 4 bits."""
    alone = World(torch.device("cpu"))
    saved = reader.manifest.lora
    signature.require_same(task, reader)
    model = describe_model(task, config.seed)
    lora.add_adapters(config, task, model, saved)
    base = _base(config, task, model, reader, alone)

    # A CPU's 16-bit products are far slower than its fp32 ones.
    dtype = DTYPES[choose_precision(config.precision if device.type == "cuda" else "fp32", device)]
    model.requires_grad_(False)
    frozen.hold_in(model, dtype, () if saved is None else saved.quantised)
    tensors.compare(alone, tensors.contents(model, ()), reader, exact=True)
    _fill(model, reader, Quantising(base, quantised.forms(model)), device)
    _merge_adapters(model)
    if supports(task, Streams):
        task.prepare_to_write(model)
    root = Root(task, model, device, dtype)
    layers = _choose_layers(config, root)
    with fused.using(layers):
        _try_out(root, alone)
    return TrainedModel(root, layers)


def _try_out(root: Root, alone: World) -> None:
    task = root.task
    if meta.defers(task) and supports(task, Verifies):
        root({}, task.verify)
    root.eval()
    if supports(task, TriesCache):
        root({}, lambda model: task.try_cache(model, alone.gather))


def _base(config: Config, task: Task, model: nn.Module, reader: Reader, alone: World) -> WeightSource:
    """The source of the weights that a LoRA checkpoint does not hold, once they are known to be unchanged."""
    saved = reader.manifest.lora
    if saved is None:
        return reader
    source = bases.Overlaid(bases.of(reader), frozen.BuiltWeights(model, first_weights(task, model, config.seed)))
    own = frozen.parameters_of(model)
    changed = []
    with progress("Checking the base model", sum(parameter.numel() for parameter in own.values())) as advance:
        for name, parameter in own.items():
            if frozen.digest(source, name, parameter.numel()) != saved.base.get(name):
                changed.append(name)
            advance(parameter.numel())
    if changed:
        raise bases.changed(reader, changed)
    return source


def _fill(model: nn.Module, reader: Reader, base: WeightSource, device: torch.device) -> None:
    """Moves a tensor at a time to the device, so that the host never holds a model from a meta build."""
    saved = reader.manifest.lora
    in_base = set(lora.held_base(saved))
    parameters = dict(model.named_parameters())
    with progress("Reading the weights", sum(parameter.nbytes for parameter in parameters.values())) as advance:
        for name, parameter in parameters.items():
            values = torch.empty(parameter.numel(), dtype=parameter.dtype, device="cpu")
            (base if name in in_base else reader).fill(name, 0, values)
            meta.replace_data(parameter, values.view(parameter.shape).to(device))
            advance(parameter.nbytes)
    tensors.load_untrained(model, tensors.contents(model, parameters), reader)
    model.to(device)


def _merge_adapters(model: nn.Module) -> None:
    """Merges those of fp32 layers. Fewer bits would round a small adapter away."""
    for layer in adapted_layers(model).values():
        if quantised.weight_of(layer) is not None:
            continue
        merged = layer.weight  # Each read adds the adapter anew.
        if merged.dtype == torch.float32:
            layer.__class__ = unadapted_class(layer)  # type: ignore[assignment]
            layer.register_parameter("weight", nn.Parameter(merged, requires_grad=False))


def _choose_layers(config: Config, root: Root) -> fused.Mode:
    """Triton's kernels, after the checks that training makes. With no kernels, fusing gains only in backward."""
    wants_kernels = config.ops.fused and root.device.type == "cuda" and config.ops.backend in ("auto", "triton")
    if not wants_kernels or backends.choose("auto", root.device, 0) != "triton":
        return "plain"
    try:
        allocate.check_layer_kernels(root)
    except backends.BackendError as error:
        raise GaccError(str(error)) from None
    return "kernels"


def choose_device(requested: str) -> torch.device:
    has_gpu = torch.cuda.is_available()
    if requested == "cuda" and not has_gpu:
        raise InputError("--device cuda: torch finds no GPU. Leave the flag out.")
    return torch.device("cuda", 0) if has_gpu and requested != "cpu" else torch.device("cpu")
