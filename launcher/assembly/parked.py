"""The host memory that `offload.activations` will take, found before training by a forward on fake tensors."""

import contextlib
import copy
import warnings

import torch

from gacc.launcher.assembly import fakes, trial
from gacc.launcher.assembly.layout import PipelineLayout
from gacc.launcher.assembly.loaders import example_batch
from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.data.loader import BatchLoader
from gacc.launcher.distributed.mesh import TOKENS
from gacc.launcher.engine.interface import Setup
from gacc.launcher.model import blocks, host_pages, meta
from gacc.launcher.model.parking import Parking
from gacc.launcher.model.root import Root
from gacc.launcher.task import Batch, forward_name
from gacc.ops import fused


def foreseen_bytes(whole: Setup, pipeline: PipelineLayout, batching: Batching, loader: BatchLoader) -> int:
    """What this rank parks at once, or at least that where samples are dealt by length. 0 if it cannot be known.

    Only a task with a meta build is tried, since its model can be copied at no cost. Call it before
    the ranks split that.
    """
    if not (whole.config.offload.activations and whole.blocks and meta.defers(whole.root.task)):
        return 0
    samples = batching.largest_micro_batch if loader.by_length is None else 1
    of_all_blocks = _of_one_forward(whole, example_batch(loader.task, loader.samples, samples))
    pipeline_rank = whole.mesh.group("pipeline").rank
    of_own_blocks = of_all_blocks * len(pipeline.stages[pipeline_rank].blocks) // len(whole.blocks)
    of_own_tokens = of_own_blocks // whole.mesh.size(*TOKENS)
    return of_own_tokens * pipeline.in_flight(pipeline_rank, batching.micro_batches)


def _of_one_forward(whole: Setup, batch: Batch) -> int:
    task = whole.root.task
    cpu = torch.device("cpu")
    pages = host_pages.Counter()
    quiet = warnings.catch_warnings(action="ignore")
    # A loss may need values or a GPU. What it has parked by the time that it fails still counts.
    with contextlib.suppress(Exception):
        model, copied_blocks = copy.deepcopy((whole.root.model, whole.blocks))
        with trial.rolled_back(task), fakes.without_error_logs(), quiet, fakes.faking(), fused.using("plain"):
            fakes.fake_model(model, {tensor.name: tensor.dtype for tensor in whole.tensors})
            blocks.wrap(model, copied_blocks, compiled=False, recomputed=True, parking=Parking(cpu, pages))
            with Root(task, model, cpu, whole.root.dtype).autocast():
                getattr(task, forward_name(task))(model, fakes.fake_batch(batch))
    return pages.taken
