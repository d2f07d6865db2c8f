"""What a real rank holds and sends, to set beside `gacc plan`."""

import ctypes
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.collectives import Group, Pending
from gacc.launcher.distributed.world import World
from gacc.launcher.training.step import Step


def _written() -> int:
    """gloo sends with writev, so the kernel's count of bytes written is the traffic."""
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("wchar"))


def _on_alias(collective: Callable[..., Pending]) -> Callable[..., Pending]:
    """The same collective on a tensor that does not own its memory, so that the caller's thread frees the buffer.

    The profiler misses a free on gloo's worker thread, which at random is the last to let go of a buffer.
    """

    def alias(tensor: Tensor) -> Tensor:
        return torch.frombuffer((ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)

    def call(group: Group, tensor: Tensor, *more: object) -> Pending:
        arguments = (alias(x) if isinstance(x, Tensor) and x.numel() else x for x in (tensor, *more))
        return Pending([collective(group, *arguments)], tensor)

    return call


def _measure(config: Config, world: World) -> tuple[int, int]:
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job = build_job(config, world)
        step, stream = Step(job), job.state.train.stream()
        step.run(next(stream), 0)
        job.state.engine.wait()
        world.gather(None)
        before = _written()
        with record_function("measured"):
            step.run(next(stream), 1)
            job.state.engine.wait()
        world.gather(None)
        sent = _written() - before
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live = peak = 0
    for event in events:
        if event.name() == "measured":
            peak = live
        elif event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live)
    peaks, sents = zip(*world.gather((peak, sent)), strict=True)
    return max(peaks), sum(sents)


def measure(_: Config, world: World, configs: Sequence[Config]) -> list[tuple[int, int]]:
    """For each config's second update: the most tensor bytes on any rank, and the bytes that all the ranks sent."""
    aliased = {name: _on_alias(getattr(Group, name)) for name in ("all_reduce", "broadcast", "all_to_all")}
    with mock.patch.multiple(Group, **aliased):
        return [_measure(config, world) for config in configs]
