"""The model as its ranks would hold it: whole, or in pipeline stages, each with a trace."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from gacc.launcher import making
from gacc.launcher.config.schema import Config
from gacc.launcher.engine.interface import Setup
from gacc.launcher.errors import GaccError
from gacc.launcher.model import blocks, parameters
from gacc.launcher.model.root import Root
from gacc.launcher.pipeline import split as splitting
from gacc.launcher.plan import kernels, outline, trace
from gacc.launcher.plan.gathered import Block, sharded_blocks
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.records import Batching
from gacc.launcher.plan.replay import Part
from gacc.launcher.plan.wire import DryMesh
from gacc.launcher.task import Batch, Task

_NO_BATCH = "the task has no batch to show. Give it an `outline(samples)` (docs/plan.md), or add --read-data"


@dataclass(frozen=True)
class Layout:
    whole: Setup
    parts: list[Part]
    split: splitting.Split | None
    blocks: Mapping[int, Block]
    """Those that stage 3 shards."""
    saved: int
    """Bytes of frozen parameters and buffers in a checkpoint."""
    untraced: str | None
    """Why activations are not counted."""


def lay_out(
    config: Config, task: Task, hardware: Hardware, mesh: DryMesh, batching: Batching, read_data: bool, stage3: bool
) -> Layout:
    model, batch = outline.build(config, task, batching.largest_micro_batch, read_data)
    dtype, count = parameters.DTYPES[hardware.precision], config.pipeline.stages
    tensors = parameters.describe(model, dtype)
    trained = {tensor.name: tensor.dtype for tensor in tensors}
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    untrained = {name: tensor.nbytes for name, tensor in named if name not in trained}
    saved = sum(untrained.get(name, 0) for name in model.state_dict(keep_vars=True))
    root = Root(task, model, torch.device("cpu"), dtype)
    bucketing = making.plug(config, "bucket")
    setup = Setup(
        config, mesh, root, tensors, blocks.find(task, model), (), bucketing, lambda: outline.fake_batch(batch or {})
    )

    with FakeTensorMode(allow_non_fake_inputs=True):
        outline.fake_model(model, trained)
        split = splitting.split(task, model, count) if count > 1 else None
        with root.autocast(), kernels.fused_layers(config, hardware.device):
            sharded = sharded_blocks(setup, batch is not None) if stage3 and mesh.group_size > 1 else {}
        traces, untraced = _trace(setup, hardware.device, batch, split.stages if split else ())

    names = {id(p): name for name, p in model.named_parameters()}
    homes = {names[id(p)]: index for index, block in enumerate(setup.blocks) for p in block.parameters()}
    parts = []
    for index in range(count):
        own = split.tensors(tensors, index) if split else tensors
        parts.append(
            Part(
                replace(setup, tensors=own),
                {name: size for name, size in untrained.items() if not split or index in split.holders[name]},
                traces[index] if traces else trace.guess(own, homes),
                batching.micro_batches,
                _in_flight(config, index, batching.micro_batches) if split else 1,
            )
        )
    return Layout(setup, parts, split, sharded, saved, untraced)


def _trace(
    setup: Setup, device: str, batch: Batch | None, stages: Sequence[torch.nn.Module]
) -> tuple[list[trace.Trace], str | None]:
    if batch is None:
        return [], _NO_BATCH
    fake_log = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, fake_log.disabled = fake_log.disabled, True  # It prints a traceback for an op that fails.
    try:
        return trace.Tracer(setup, device).run(batch, stages), None
    except GaccError:
        raise
    except Exception as error:
        return [], f"the loss does not run on tensors that have no values ({outline.brief(error)})"
    finally:
        fake_log.disabled = was_disabled


def _in_flight(config: Config, stage: int, micro_batches: int) -> int:
    order = making.plug(config, "pipeline").order(stage, config.pipeline.stages, micro_batches)
    return max(itertools.accumulate(1 if kind == "forward" else -1 for kind, _ in order))
