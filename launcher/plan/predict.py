"""A config to its plan."""

from collections.abc import Iterator, Set
from pathlib import Path

import torch

from gacc.launcher import assemble, making
from gacc.launcher.cluster.folder import with_dir
from gacc.launcher.config import checks, schema
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.parts import Layout, lay_out
from gacc.launcher.plan.records import Batching, Plan, Stage
from gacc.launcher.plan.replay import Replay
from gacc.launcher.plan.wire import DryMesh
from gacc.launcher.samples import split
from gacc.launcher.sizes import batch_size, describe_batch, group_size
from gacc.launcher.task import Task, has_method
from gacc.ops.optimizers import Lamb, Optimizer

STAGES = range(4)


def predict(config: Config, hardware: Hardware, read_data: bool = False, given: Set[str] = frozenset()) -> Plan:
    """`given` holds the keys on the command line."""
    checks.check_ranks(config, hardware.ranks, given)
    count = config.pipeline.stages
    ranks = hardware.ranks // count
    mesh = DryMesh(hardware.ranks, group_size(config, ranks, hardware.per_node), count, hardware.device)
    accumulation, optimizer = making.plug(config, "accumulation"), making.plug(config, "optimizer")
    size = batch_size(config, ranks)
    sizes = split(accumulation, size, ranks)
    batching = Batching(size, ranks, len(sizes[0]), max(map(max, sizes)))
    pipeline = assemble.describe_pipeline(config, batching.micro_batches) if count > 1 else {}

    refused = {stage: why for stage in STAGES if (why := _refusal(config, stage))}
    task = making.make_task(_for_reading(config))
    knows_vocabulary = read_data or _settle_vocabulary(config, task)
    layout = lay_out(config, task, hardware, mesh, batching, read_data, stage3=3 not in refused)
    tensors = layout.whole.tensors
    parameters = sum(tensor.numel for tensor in tensors)
    described = task.describe() if read_data and has_method(task, "describe") else {}
    lines = {
        **{name: line for name, line in described.items() if name.endswith(("read", "left out"))},
        "parameters": f"{parameters:,} trainable, in {len(tensors)} tensors",
        "batch": describe_batch(accumulation, size, ranks),
        "sharding": f"stage {config.sharding.stage}, in groups of {mesh.group_size}",
        **pipeline,
        **(layout.split.describe(tensors, layout.whole.blocks) if layout.split else {}),
    }
    return Plan(
        hardware=hardware,
        batch=batching,
        parameters=parameters,
        checkpoint=4 * parameters * (1 + len(optimizer.moments)) + layout.saved,
        stage=config.sharding.stage,
        stages={stage: _stage(layout, mesh, batching, optimizer, stage) for stage in STAGES if stage not in refused},
        refused=refused,
        counts_activations=layout.untraced is None,
        lines=lines,
        notes=list(_notes(config, layout, batching, knows_vocabulary)),
    )


def _for_reading(config: Config) -> Config:
    """A run that has begun has its tokenizer in its folder. A plan must not make a folder for one that has not."""
    if config.run.dir and Path(config.run.dir, "config.yaml").exists():
        return config
    return with_dir(config, None)


def _settle_vocabulary(config: Config, task: Task) -> bool:
    """Whether its size is known. A shipped task with no `data.path` trains its tokenizer on the small demo text."""
    model, data = config.model, config.data
    if not config.task.target.startswith("gacc.") or data.tokenizer or (model and model.pretrained):
        return True
    if data.path or data.vocab_size:
        return False
    try:
        task.dataset("train")
    except InputError:  # This task has no use for demo text.
        return False
    return True


def _refusal(config: Config, stage: int) -> str | None:
    try:
        checks.check(config.model_copy(update={"sharding": config.sharding.model_copy(update={"stage": stage})}))
    except InputError as error:
        return str(error).partition(". ")[0]
    return None


def _stage(layout: Layout, mesh: DryMesh, batching: Batching, optimizer: Optimizer, stage: int) -> Stage:
    blocks = layout.blocks if stage == 3 else {}
    replays = [Replay(part, mesh, stage, blocks, len(optimizer.moments)) for part in layout.parts]
    memories, sent = zip(*(replay.run() for replay in replays), strict=True)
    fullest = max(range(len(replays)), key=lambda index: memories[index].total)
    buckets, group = replays[fullest].buckets, replays[fullest].group

    # The sums that every update agrees on: its counts, its norms and flags, and LAMB's norms.
    vector = torch.empty(2 * len(layout.whole.tensors), dtype=torch.float64, device="meta")
    mesh.data().all_reduce(vector.new_empty(2))
    mesh.everyone().all_reduce(vector.new_empty(len(vector) + 6))
    if isinstance(optimizer, Lamb):
        group.all_reduce(vector)
    wire = sum(sent) * batching.data_ranks + mesh.take_sent() * mesh.world.size
    itemsize = DTYPES[layout.whole.config.accumulation.dtype].itemsize
    wire += _between_stages(layout, batching, itemsize * batching.data_ranks // group.size)
    largest = max((bucket.numel for bucket in buckets), default=0) * itemsize
    return Stage(memories[fullest], round(wire), len(buckets), largest, len(blocks), fullest)


def _between_stages(layout: Layout, batching: Batching, bytes_in_all_copies: int) -> float:
    """Activations go one way and their gradients the other, and the stages that share a weight sum its gradient."""
    if layout.split is None:
        return 0
    hidden = sum(part.trace.output for part in layout.parts) * batching.size / batching.largest_micro_batch
    tied = sum(tensor.numel * (len(layout.split.holders[tensor.name]) - 1) for tensor in layout.whole.tensors)
    return 2 * (hidden + tied * bytes_in_all_copies)


def _notes(config: Config, layout: Layout, batching: Batching, knows_vocabulary: bool) -> Iterator[str]:
    if layout.untraced:
        also = ", nor is their traffic between pipeline stages" if layout.split else ""
        yield f"Activations are not counted{also}: {layout.untraced}."
    if batching.size < batching.data_ranks:
        idle = batching.data_ranks - batching.size
        yield f"{idle:,} of {batching.data_ranks:,} data-parallel ranks get no samples. Raise batch.size."
    if not knows_vocabulary:
        yield "A tokenizer that is yet to be trained counts at its largest size. --read-data trains it."
    if config.sharding.stage == 3 and layout.whole.mesh.group_size > 1:
        found, total = len(layout.blocks), len(layout.whole.blocks)
        if found < total or not found:
            yield f"Stage 3 shards the weights of {found} of {total} blocks (docs/sharding.md)."
    if config.compile:
        yield "Activations are those without compile, which usually keeps fewer."
    if config.sharding.target != schema.Sharding().target:
        yield f"The figures are for gacc's own stages, not for sharding._target_={config.sharding.target}."
    if "ntasks" in str(config.slurm.extra):
        yield "The task counts in slurm.extra are not read: the ranks are those of launch.nproc or the GPUs."
