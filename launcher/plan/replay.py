"""An update of one rank: a trace, played through the engine's own buffers, routes and window on meta tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from gacc.launcher.engine import flat
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.reduction import Routes, Window
from gacc.launcher.plan.gathered import Block, Gathered
from gacc.launcher.plan.kernels import uses_triton
from gacc.launcher.plan.ledger import Ledger
from gacc.launcher.plan.records import Memory
from gacc.launcher.plan.trace import Trace
from gacc.launcher.plan.wire import DryMesh
from gacc.ops import twins
from gacc.ops.layout import round_up

_SCRATCH_TILES = 2
"""The temporaries of an optimizer pass in plain torch ops."""


@dataclass(frozen=True)
class Part:
    """What one pipeline stage holds and runs; without a pipeline, the whole model."""

    setup: Setup
    untrained: Mapping[str, int]
    """Bytes of each frozen parameter and buffer."""
    trace: Trace
    micro_batches: int
    in_flight: int
    """The most micro-batches that have had their forward and wait for their backward."""


class Replay:
    def __init__(self, part: Part, mesh: DryMesh, stage: int, blocks: Mapping[int, Block], moments: int) -> None:
        """`blocks` are those that stage 3 shards. The rest of the model is then at stage 1, with no overlap."""
        self._part, self._mesh, self._blocks, self._moments = part, mesh, blocks, moments
        self._sharded = {name for block in blocks.values() for name in block.names}
        self._fsdp = stage == 3 and mesh.group_size > 1
        self._stage = 1 if self._fsdp else min(stage, 2)
        self._setup = replace(part.setup, tensors=[t for t in part.setup.tensors if t.name not in self._sharded])
        self.group = mesh.inside() if stage else mesh.alone()
        self.buckets = flat.plan_buckets(self._setup, self._stage)
        self._homes = {t.name: index for index, bucket in enumerate(self.buckets) for t in bucket.tensors}
        self._ledger = Ledger()
        self._fullest = 0, 0
        """Bytes of buffers and of activations."""

    def run(self) -> tuple[Memory, float]:
        """The rank's memory at its peak, and the bytes that it sends."""
        with self._ledger:
            self._buffers, self._window, self._eager = flat.plan_reduction(
                self._setup, self.buckets, self._stage, overlap=not self._fsdp
            )
            block_gradients = torch.empty(sum(block.trained for block in self._blocks.values()), device="meta")
            self._gradients = self._ledger.live
            if not self._buffers.accumulates:  # The pool fills in the first update, and stays.
                self._micro_batch(last=False)
                self._window.drain()
            self._mesh.take_sent()
            sent = (self._part.micro_batches - 1) * self._micro_batch(last=False) if self._part.micro_batches > 1 else 0
            sent += self._micro_batch(last=True)
            self._window.drain()
            if len(block_gradients):
                Window(0).add(
                    Routes(self._mesh, 2, False, 1, flat.wire_dtype(self._setup)).join_copies(0, block_gradients)
                )
            self._consider(self._ledger.take_peak(), 0)
            self._consider(self._ledger.live + self._scratch(), 0)
        for bucket in self.buckets:
            self.group.all_gather(torch.empty(bucket.numel, dtype=bucket.dtype, device="meta"))
        memory = Memory(self._weights(), self._gradients, self._optimizer(), *self._fullest)
        return memory, sent + self._mesh.take_sent()

    def _micro_batch(self, last: bool) -> float:
        """Returns the bytes sent."""
        trace, reduces = self._part.trace, last or not self._buffers.accumulates
        waiting = 0 if last else (self._part.in_flight - 1) * trace.kept
        gathered = Gathered(self._blocks, self._mesh.group_size, self._mesh.gloo)
        reached = {event.subject for event in trace.events if event.kind == "done"}
        awaited = [{t.name for t in bucket.tensors} & reached for bucket in self.buckets]
        reduced = 0
        for event in trace.events:
            self._consider(self._ledger.take_peak() + gathered.held, waiting + event.peak)
            name = str(event.subject)
            if event.kind == "turn":
                self._window.drain()
            elif event.kind == "write" and name in self._homes:
                self._buffers.view(self._homes[name], name)
            elif event.kind == "done" and name in self._homes:
                awaited[self._homes[name]].discard(name)
            if reduces and (event.kind == "end" or (event.kind == "done" and self._eager)):
                while reduced < len(self.buckets) and not awaited[reduced]:
                    self._buffers.view(reduced, self.buckets[reduced].tensors[0].name)
                    self._window.add(self._buffers.reduce(reduced, True, last))
                    reduced += 1
            self._consider(self._ledger.take_peak() + gathered.follow(event), waiting + event.live)
        return self._mesh.take_sent() + gathered.sent

    def _consider(self, engine: int, activations: int) -> None:
        self._fullest = max(self._fullest, (engine - self._gradients, activations), key=sum)

    def _weights(self) -> int:
        return (
            sum(bucket.numel * bucket.dtype.itemsize for bucket in self.buckets)
            + sum(block.shard for block in self._blocks.values())
            + sum(size for name, size in self._part.untrained.items() if name not in self._sharded)
        )

    def _pieces(self) -> list[int]:
        return [round_up(segment.length) for bucket in self.buckets for segment in bucket.segments(0)]

    def _optimizer(self) -> int:
        masters = sum(bucket.shard_numel for bucket in self.buckets if bucket.dtype != torch.float32)
        elements = sum(self._pieces()) + sum(block.trained for block in self._blocks.values())
        return 4 * (masters + self._moments * elements)

    def _scratch(self) -> int:
        device = "cpu" if self._mesh.gloo else "cuda"
        if uses_triton(self._setup.config, device):
            return 0
        tile = twins.CPU_TILE if device == "cpu" else twins.GPU_TILE
        return _SCRATCH_TILES * 4 * min(tile, max(self._pieces(), default=0))
