"""What a real rank holds and sends, to set beside `gacc plan`."""

import ctypes
import gc
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.process import bytes_written
from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.collectives import Group, Pending
from gacc.launcher.distributed.world import World
from gacc.launcher.training.step import Step


def _alias(value: Any) -> Any:
    """A tensor on the same memory that does not own it. Anything but a tensor with elements is returned as it is."""
    if not isinstance(value, Tensor) or value.numel() == 0:
        return value
    memory = (ctypes.c_byte * value.nbytes).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).view(value.shape)


def _on_alias(collective: Callable[..., Pending]) -> Callable[..., Pending]:
    """The same collective on a tensor that does not own its memory, so that the caller's thread frees the buffer.

    The profiler misses a free on gloo's worker thread, which at random is the last to let go of a buffer.
    """

    def call(group: Group, tensor: Tensor, *more: object) -> Pending:
        arguments = map(_alias, (tensor, *more))
        return Pending([collective(group, *arguments)], then=lambda: (tensor, more))  # That keeps them until the wait.

    return call


def peak_bytes(profiler: profile, mapped: Iterable[Path] = (), added: bool = False) -> int:
    """The most tensor bytes that were alive at once, from the start of any range `measured` on.

    With `added`, those that were alive at that start are left out.

    The profiler counts a mapped file as a tensor of its size, however little is read. Those in `mapped` are left out.
    """
    file_sizes = {path.stat().st_size for path in mapped}
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live = 0
    peak = 0
    for event in events:
        if event.name() == "measured":
            live = peak = 0 if added else live
        elif event.name() == "[memory]" and abs(event.nbytes()) not in file_sizes:
            live += event.nbytes()
            peak = max(peak, live)
    return peak


def _measure(config: Config, world: World, added: bool) -> tuple[int, int]:
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job = build_job(config, world)
        step = Step(job)
        stream = job.state.train.stream()
        step.run(next(stream), 0)
        job.state.engine.wait()
        world.gather(None)
        before = bytes_written()
        with record_function("measured"):
            step.run(next(stream), 1)
            job.state.engine.wait()
        world.gather(None)
        sent = bytes_written() - before
    return max(world.gather(peak_bytes(profiler, added=added))), sum(world.gather(sent))


def measure(_: Config, world: World, configs: Sequence[Config], added: bool = False) -> list[tuple[int, int]]:
    """For each config's second update: the most tensor bytes on any rank, and the bytes that all the ranks sent."""
    aliased = {name: _on_alias(getattr(Group, name)) for name in ("all_reduce", "broadcast", "all_to_all")}
    with mock.patch.multiple(Group, **aliased):
        return [_measure(config, world, added) for config in configs]


def activations(config: Config, world: World) -> int:
    """The most that an update adds to a rank's tensors. Gradients are reduced after backward, in small buckets."""
    after_backward = config.override({"bucket.overlap": False, "bucket.size_mb": 1.0})
    return measure(config, world, [after_backward], added=True)[0][0]
