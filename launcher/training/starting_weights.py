"""The weights that a run started from: knowing them again, and lending them to the model for a while."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch

from gacc.launcher.assembly.instantiate import describe_model, first_weights, make_task
from gacc.launcher.assembly.job import Job
from gacc.launcher.checkpoint import directory
from gacc.launcher.checkpoint.manifest import WEIGHTS
from gacc.launcher.checkpoint.references import Origin
from gacc.launcher.cluster import watchdog
from gacc.launcher.config.schema import TASK_SETTINGS
from gacc.launcher.errors import InputError, SavesFirst
from gacc.launcher.model import frozen, lora, placements
from gacc.launcher.model.first_weights import WeightSource
from gacc.launcher.model.weights import fill

_CHUNK = 1 << 22


class ReferenceIsGone(InputError, SavesFirst):
    """Values are missing, and the weights that the run started from are no longer to be had."""


def checksum(job: Job) -> int:
    """A number from the bits of the trainable weights. It is a sum over their elements, so no layout changes it."""
    state = job.state
    pipeline_rank = state.mesh.index("pipeline")
    total = 0
    for entry, values in state.values(state.contents()):
        is_first_holder = job.holders.get(entry.name, [pipeline_rank])[0] == pipeline_rank
        if entry.kind == WEIGHTS and entry.name in state.shard.rules and is_first_holder:
            sums = [chunk.sum(dtype=torch.int64) for chunk in values.view(torch.int32).split(_CHUNK)]
            total += (2 * zlib.crc32(entry.name.encode()) + 1) * sum(map(int, sums))
    return int(sum(job.world.gather(total)) % 2**63)


def _first_weights(job: Job) -> WeightSource:
    config = job.config
    saved = job.state.lora
    task = make_task(config)
    model = describe_model(task, config.seed)
    if saved is not None:
        lora.adapt(task, model, config.lora, config.seed, saved.token_rows, saved.with_experts)
    return frozen.BuiltWeights(model, first_weights(task, model, config.seed))


def _load(job: Job, checkpoint: str | None) -> None:
    """Fills in the task's first weights, and over them those of `checkpoint`, as far as they can be read.

    A source that is gone may not be needed, as a checkpoint is not by new adapters. The checksum shows if one is.
    """
    state = job.state
    placed = placements.of(state.model)
    with contextlib.suppress(InputError, OSError):
        fill(state.shard.pieces, placements.Parts(_first_weights(job), placed))
    job.world.gather(None)  # Ranks read at different speeds, and only this wait has no short time-out.
    if checkpoint is not None:
        with contextlib.suppress(InputError, OSError):
            fill(state.shard.pieces, placements.Parts(directory.open_path(Path(checkpoint), "", job.world), placed))
        job.world.gather(None)
    state.engine.publish()


@contextlib.contextmanager
def restored(job: Job, origin: Origin) -> Iterator[None]:
    """Gives the model its starting weights meanwhile. Its own wait in host memory. Every rank must enter it."""
    state = job.state
    job.changes.synchronize()
    state.engine.wait()
    own = [piece.master.to("cpu", copy=True) for piece in state.shard.pieces]

    def put_back() -> None:
        state.engine.wait()
        for piece, values in zip(state.shard.pieces, own, strict=True):
            piece.master.copy_(values)
        state.shard.write_weights()
        state.engine.publish()

    try:
        with watchdog.clock(is_running=False):
            _load(job, origin.checkpoint)
            if checksum(job) != origin.checksum:
                raise ReferenceIsGone(_why_gone(origin))
        yield
    except SavesFirst:  # After any other error the ranks cannot talk.
        put_back()
        raise
    put_back()


def _why_gone(origin: Origin) -> str:
    source = origin.checkpoint or f"the files of {TASK_SETTINGS.start_keys[0]}"
    return (
        "Some samples have no log-probability under the reference yet, and the weights that this run started from have "
        f"changed or are gone. Restore {source}, or start a new run from this one with checkpoint.init_from."
    )
