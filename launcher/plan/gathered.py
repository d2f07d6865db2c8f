"""Stage 3's blocks: what FSDP2 keeps of each, and what it holds and sends as a micro-batch passes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gacc.launcher.engine import probe
from gacc.launcher.engine.flat import wire_dtype
from gacc.launcher.engine.interface import Setup
from gacc.launcher.plan.trace import Event
from gacc.ops.layout import round_up


@dataclass(frozen=True)
class Block:
    names: frozenset[str]
    shard: int
    """Bytes that a rank keeps of the weights. Those of trainable ones are the fp32 masters."""
    trained: int
    """Elements in a rank's share of the gradients, and of each moment."""
    whole: int
    """Bytes when gathered."""
    reduced: int
    """Bytes of all its gradients on the wire."""
    gradients: Mapping[str, int]
    """Bytes of each whole gradient, as backward makes it."""


def sharded_blocks(setup: Setup, has_batch: bool) -> dict[int, Block]:
    """By their index among the model's blocks."""
    from gacc.launcher.engine.fsdp import shardable  # Importing FSDP2 takes a second.

    model, ranks = setup.root.model, setup.mesh.group_size
    safe, strays = probe.observe(setup) if has_batch else (list(range(len(setup.blocks))), set())
    found = {}
    for block, names, dtype in shardable(model, [setup.blocks[index] for index in safe], setup.tensors, strays):
        parameters = {name: model.get_parameter(name) for name in names}
        local = {name: math.ceil(len(p) / ranks) * (p.numel() // len(p)) for name, p in parameters.items()}
        trained = [name for name, p in parameters.items() if p.requires_grad]
        found[setup.blocks.index(block)] = Block(
            names=frozenset(names),
            shard=sum(local[name] * (4 if p.requires_grad else p.itemsize) for name, p in parameters.items()),
            trained=sum(round_up(local[name]) for name in trained),
            whole=sum(local.values()) * ranks * dtype.itemsize,
            reduced=sum(local[name] for name in trained) * ranks * wire_dtype(setup).itemsize,
            gradients={name: parameters[name].numel() * dtype.itemsize for name in trained},
        )
    return found


class Gathered:
    """Follows one micro-batch. FSDP2 gathers into a buffer and copies the weights out of it. It keeps that
    buffer until the next block in forward, gathers one block ahead in backward, and keeps each reduction's
    input until the next."""

    def __init__(self, blocks: Mapping[int, Block], ranks: int, gloo: bool) -> None:
        self._blocks: Mapping[object, Block] = dict(blocks.items())
        self._ranks, self._gloo = ranks, gloo
        self._order: list[Block] = []
        self._current: Block | None = None
        self._ahead: Block | None = None
        self._written: dict[object, int] = {}
        self._weights = self._buffer = self._reducing = 0
        self.sent = 0.0

    @property
    def held(self) -> int:
        return self._weights + self._buffer + self._reducing + sum(self._written.values())

    def follow(self, event: Event) -> int:
        """Returns the most that is held while it deals with the event."""
        block, most = self._blocks.get(event.subject), 0
        if event.kind == "enter" and block:
            self._order.append(block)
            self._weights = self._buffer = self._send(block.whole)
        elif event.kind == "leave" and block:
            self._weights = 0
        elif event.kind == "turn":
            self._buffer = 0
        elif event.kind == "return" and block:
            most = self._reduce()
            self._return_to(block)
        elif event.kind == "write" and self._current and event.subject in self._current.gradients:
            self._written[event.subject] = self._current.gradients[str(event.subject)]
        elif event.kind == "done" and self._current and len(self._written) == len(self._current.gradients):
            most = self._reduce()
        elif event.kind == "end":
            most = self._reduce()
            self._buffer = self._reducing = 0
        return max(most, self.held)

    def _send(self, size: int) -> int:
        self.sent += size * (self._ranks - 1) / self._ranks
        return size

    def _return_to(self, block: Block) -> None:
        self._weights = block.whole if block is self._ahead else self._send(block.whole)
        earlier: Sequence[Block] = self._order[: self._order.index(block)]
        self._current, self._ahead = block, earlier[-1] if earlier else None
        self._buffer = self._send(self._ahead.whole) if self._ahead else 0

    def _reduce(self) -> int:
        if (block := self._current) is None:
            return 0
        self._current, self._weights, self._written = None, 0, {}
        self._reducing = self._send(block.reduced)
        received = block.reduced if self._gloo else block.reduced // self._ranks
        return self.held + max(sum(block.gradients.values()), received)
