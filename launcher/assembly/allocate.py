"""Phase 3, allocate: only what this rank keeps, on its device, and the strategies that work on it."""

import logging
from dataclasses import replace
from typing import Any

import psutil
import torch

from gacc.launcher.assembly.layout import PipelineLayout
from gacc.launcher.assembly.optimizer import state_bytes
from gacc.launcher.config import schema
from gacc.launcher.distributed.agreement import broadcast_tensors
from gacc.launcher.distributed.mesh import DATA
from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.engine.interface import Engine, Setup
from gacc.launcher.engine.layout import EngineLayout
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.model import batch_norm, blocks
from gacc.launcher.model.root import Root
from gacc.launcher.pipeline.runner import Pipelined
from gacc.launcher.pipeline.split import keep_only
from gacc.launcher.pipeline.ties import TiedAcrossStages
from gacc.launcher.strategies import cuda_graphs
from gacc.launcher.strategies.batch_loss import BatchLoss
from gacc.launcher.strategies.clipping import Clip, GlobalClip, LocalClip
from gacc.launcher.strategies.runner import Runner, Sequential
from gacc.launcher.task import has_batch_loss, is_shipped
from gacc.ops import backends, fused
from gacc.ops.optimizers import Optimizer

log = logging.getLogger(__name__)

_STATISTICS = -1
"""The index of BatchNorm's communicator. On a shared one, its order among the buckets' reductions would matter."""


def share_statistics(whole: Setup) -> None:
    """Makes the model's BatchNorm layers take their statistics over all the data-parallel ranks."""
    root, mesh = whole.root, whole.mesh
    if mesh.size(*DATA) > 1 and batch_norm.layers(root.model) and getattr(root.task, "shared_batch_norm", True):
        root.statistics = batch_norm.SharedStatistics(mesh.group(*DATA, communicator=_STATISTICS))
        root.statistics.install(root.model)


def drop_other_stages(setup: Setup, pipeline: PipelineLayout, stage: int) -> None:
    """Leaves only this rank's stage in the model. Stages that share a weight first agree on its values."""
    if (parts := pipeline.split) is not None:
        model = setup.root.model
        shared = [p for name, p in model.named_parameters() if len(parts.holders[name]) > 1 and not p.is_meta]
        broadcast_tensors(setup.mesh.host(), shared)
        keep_only(model, parts, stage)
        setup.root.stage = parts.stages[stage]


def require_memory(setup: Setup, optimizer: Optimizer) -> None:
    """Refuses a CPU rank whose masters, gradients and moments alone are more than its machine has."""
    count, stage = sum(tensor.numel for tensor in setup.tensors), setup.config.sharding.stage
    kept = state_bytes(optimizer, setup.tensors, setup.config.ema)
    needed = (4 * count + kept) // (setup.mesh.size("shard") if stage else 1)
    if setup.mesh.world.device.type == "cpu" and needed > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"A rank's share of {count:,} parameters takes at least {needed / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:,.0f} GB. Use a smaller model, or more machines with sharding.stage=3."
        )


def engine_and_runner(
    setup: Setup, sharding: Any, layout: EngineLayout | None, pipeline: PipelineLayout
) -> tuple[Engine, Runner]:
    config, root = setup.config, setup.root
    compiled = blocks.wrap(root.model, setup.blocks, config.compile, config.activation_checkpointing)
    setup = replace(setup, compiled=compiled)
    engine = sharding.build(setup) if layout is None else sharding.allocate(setup, layout)
    runner: Sequential | Pipelined = _graphed(root, engine) if config.cuda_graphs else Sequential(root, engine)
    if pipeline.split is not None and pipeline.schedule is not None:
        tied = TiedAcrossStages(engine, setup.mesh, pipeline.split.holders)
        engine, runner = tied, Pipelined(root, engine, setup.mesh, pipeline.schedule)
    return engine, BatchLoss(root, runner, setup.mesh) if has_batch_loss(root.task) else runner


def _graphed(root: Root, engine: Engine) -> Sequential:
    if not (is_shipped(root.task) and is_shipped(root.model) and type(engine) is FlatEngine):
        raise InputError(
            "cuda_graphs=true takes gacc's own BERT, GPT and Llama, under its own tasks and sharding. A replay runs no "
            "Python, so it would silently freeze what other code draws or decides on the host. Use cuda_graphs=false."
        )
    if root.device.type not in cuda_graphs.RECORDERS:
        log.warning("cuda_graphs has no effect on a CPU")
        return Sequential(root, engine)
    return cuda_graphs.Graphed(root, engine)


def choose_backend(
    settings: schema.Ops, engine: Engine, optimizer: Optimizer, size: int, dtype: torch.dtype, device: torch.device
) -> str:
    """Picks what runs the optimizer and the fused layers for a model of `size` parameters, and tries it on a GPU."""
    try:
        # With no moments to update, compiling saves too little for its memory.
        name = backends.choose(settings.backend, device, size if optimizer.moments else 0)
    except backends.BackendError as error:
        raise InputError(str(error)) from None
    if name == "triton" and device.type == "cuda":
        try:
            backends.check_kernels(backends.load(name), optimizer, engine.pieces, device)
            if settings.fused:
                backends.check_layers(dtype, device)
        except backends.BackendError as error:
            raise GaccError(str(error)) from None
    fused.use("plain" if not settings.fused else "kernels" if name == "triton" else "reference")
    return name


def clipping(settings: schema.Clip, engine: Engine, data_ranks: int, backend: str) -> Clip:
    if settings.after_reduce or settings.max_norm is None:
        return GlobalClip(settings.max_norm)
    return LocalClip(settings.max_norm, data_ranks, engine.local_gradients, backends.load(backend))
