"""`TrainState`, which decides what a checkpoint holds: `manifest` and `values` save it, and `load` reads it back."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor, nn

from gacc.launcher.checkpoint import base, signature, tensors, torch_state, user_state
from gacc.launcher.checkpoint.manifest import AVERAGE, WEIGHTS, Adapter, Entry, Manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.checkpoint.references import Origin, References
from gacc.launcher.checkpoint.user_state import LoadsState, SavesState
from gacc.launcher.data.loader import BatchLoader
from gacc.launcher.data.mix import Mix
from gacc.launcher.data.stream import Stream
from gacc.launcher.distributed.agreement import broadcast_tensors
from gacc.launcher.distributed.mesh import HOLDERS, STAGE, Mesh
from gacc.launcher.engine.interface import Engine, is_sharded, local_part
from gacc.launcher.errors import SavesFirst
from gacc.launcher.model import placements
from gacc.launcher.model.weights import fill
from gacc.launcher.strategies.scaler import DynamicScaler, Scaler, StaticScaler
from gacc.launcher.task.abilities import Exports, HasEvalFingerprint, HasFingerprint, supports
from gacc.ops.average import MovingAverage
from gacc.ops.optimizers import Optimizer
from gacc.ops.placement import Placement
from gacc.ops.shard import Shard
from gacc.ops.torch_optimizer import TorchOptimizer


@dataclass
class TrainState:
    """One rank's part of everything that training changes, and what identifies the run that it belongs to."""

    mesh: Mesh
    model: nn.Module
    engine: Engine
    shard: Shard
    optimizer: Optimizer
    scaler: Scaler
    progress: Progress
    train: BatchLoader
    eval: BatchLoader | None
    config: dict[str, Any]
    lora: Adapter | None = None
    ema: MovingAverage | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    offloaded_bytes: int = 0
    """The host memory that this rank keeps its state in, which a save must leave alone."""
    references: References | None = None

    @property
    def moments(self) -> list[str]:
        """The kinds of optimizer state. That of a `torch.optim` class goes by the class's name."""
        optimizer = self.optimizer
        if isinstance(optimizer, TorchOptimizer):
            return [optimizer.kind.__name__]
        return list(optimizer.moments)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the model the moving average as its weights meanwhile. Every rank must enter it."""
        self._swap_average()
        try:
            yield
        except SavesFirst:  # After any other error the ranks cannot talk.
            self._swap_average()
            raise
        self._swap_average()

    def _swap_average(self) -> None:
        assert self.ema is not None
        self.engine.wait()
        self.ema.swap()
        self.shard.write_weights()
        self.engine.publish()

    def synchronize(self) -> None:
        """Waits for the weights, and gives every rank the first rank's buffers, such as BatchNorm's means."""
        self.engine.wait()
        peers = self.mesh.group(*STAGE)
        buffers = dict(self.model.named_buffers())
        forms = self.mesh.world.gather({name: (tuple(x.shape), str(x.dtype)) for name, x in buffers.items()})
        # A cache that each rank has grown to fit its own batches stays that rank's own.
        alike = [name for name in sorted(buffers) if len({forms[rank].get(name) for rank in peers.ranks}) == 1]
        broadcast_tensors(peers, [buffers[name] for name in alike])

    def contents(self) -> tensors.Contents:
        """This rank's `state_dict()`. Raises if it cannot be saved."""
        self.engine.wait()
        return tensors.contents(self.model, self.shard.rules)

    def manifest(self, own: tensors.Contents) -> Manifest:
        """A snapshot of everything but the tensors' values."""
        return Manifest(
            progress=copy.deepcopy(self.progress),
            batch_size=self.train.batch_size,
            config=self.config,
            data=self.data_identity(),
            eval_data=self.eval_identity(),
            states=copy.deepcopy(self._states()),
            moments=self.moments,
            exports=supports(self.train.task, Exports),
            tensors=own.tensors,
            aliases=own.aliases,
            signature=signature.of(self.train.task),
            lora=self.lora,
        )

    def _states(self) -> dict[str, Any]:
        """The state of each strategy, data set and callback that has one."""
        states: dict[str, Any] = {"scale": self.scaler.scale}
        for name, strategy in (("scaler", self.scaler), ("optimizer", self.optimizer)):
            if supports(strategy, SavesState):
                states[name] = strategy.state_dict()
        samples = self.train.samples
        if isinstance(samples, Mix):
            states["mix"] = samples.state_dict()
        if isinstance(samples, Stream):
            states["stream"] = user_state.of_stream(samples, self.progress.position)
        if self.ema is not None:
            states["ema"] = {"updates": self.ema.updates}
        if self.references is not None and self.references.origin is not None:
            states["reference"] = self.references.origin._asdict()
        if self.callbacks:
            states["callbacks"] = user_state.of_callbacks(self.callbacks)
        return states

    def values(self, own: tensors.Contents) -> Iterator[tuple[Entry, Tensor]]:
        """The slices of tensors that this rank writes. Ranks that hold the same ones take them in turn."""
        replica = self.mesh.index(*STAGE) // self.engine.group.size
        replicas = self.mesh.size(*STAGE) // self.engine.group.size
        placed = placements.of(self.model)
        holder_index = {split: self.mesh.index(*axes) for split, axes in HOLDERS.items()}
        for place in range(replica, len(self.shard.pieces), replicas):
            piece = self.shard.pieces[place]
            by_kind = {WEIGHTS: piece.master, **piece.moments}
            if self.ema is not None:
                by_kind[AVERAGE] = self.ema.values[place]
            for kind, tensor in by_kind.items():
                yield _entry(kind, piece.name, piece.local_offset, len(tensor), placed.get(piece.name)), tensor
        if isinstance(self.optimizer, TorchOptimizer):
            yield from torch_state.values(self.optimizer)
        for index, (name, tensor) in enumerate(own.untrained.items()):
            if self.lora and name in self.lora.base:
                continue
            offset, part = local_part(tensor)
            placement = placed.get(name)
            split = None if placement is None else placement.axis
            writer = 0 if name.endswith(tensors.EXTRA) else index % self.mesh.size(*HOLDERS[split])
            if len(part) and (replica == 0 if is_sharded(tensor) else holder_index[split] == writer):
                yield _entry(WEIGHTS, name, offset, len(part), placement), part

    def load(self, reader: Reader, moments: bool, exact: bool) -> None:
        """Fills the tensors from a checkpoint. Unless `exact`, those that only one side has are left alone.

        The moving average is the checkpoint's if that has one and it is `exact`. Otherwise it starts anew.
        """
        signature.require_same(self.train.task, reader)
        base.require_same(self.lora, reader, exact)
        own = self.contents()
        tensors.compare(self.mesh.world, own, reader, exact)
        placed = placements.of(self.model)
        fill(self.shard.pieces, placements.Parts(reader, placed))
        if moments:
            self._load_moments(reader, placed)
        if self.ema is not None:
            self.ema.copy_weights()
            if exact and "ema" in reader.manifest.states:
                self.ema.updates = reader.manifest.states["ema"]["updates"]
                averages = placements.Parts(reader.of_kind(AVERAGE), placed)
                for piece, average in zip(self.shard.pieces, self.ema.values, strict=True):
                    averages.fill(piece.name, piece.local_offset, average)
        if self.references is not None:
            self.references.checkpoint = str(reader.folder.resolve())
            if exact and "reference" in reader.manifest.states:
                self.references.origin = Origin(**reader.manifest.states["reference"])
        tensors.load_untrained(self.model, own, reader)
        self.mesh.world.gather(None)  # Ranks read at different speeds, and only this wait has no short time-out.
        self.engine.publish()

    def _load_moments(self, reader: Reader, placed: Mapping[str, Placement]) -> None:
        for piece in self.shard.pieces:
            for kind, moment in piece.moments.items():
                placements.Parts(reader.of_kind(kind), placed).fill(piece.name, piece.local_offset, moment)
        if isinstance(self.optimizer, TorchOptimizer):
            torch_state.load(self.optimizer, self.shard, reader, self.mesh.world)

    def load_scaler(self, saved: Manifest) -> None:
        """Restores the scaler's state. A user's scaler with no `load_state_dict` gets its scale back."""
        scaler = self.scaler
        if "scaler" in saved.states and supports(scaler, LoadsState):
            scaler.load_state_dict(saved.states["scaler"])
        elif not isinstance(scaler, StaticScaler | DynamicScaler):
            scaler.scale = saved.states["scale"]

    def load_optimizer(self, saved: Manifest) -> None:
        """Restores the `state_dict()` that a user's optimizer may have beside its moments."""
        if "optimizer" in saved.states:
            cast(LoadsState, self.optimizer).load_state_dict(saved.states["optimizer"])

    def data_identity(self) -> dict[str, Any]:
        identity = _identity(self.train)
        task = self.train.task
        if supports(task, HasFingerprint):
            identity["fingerprint"] = str(task.fingerprint())
        return identity

    def eval_identity(self) -> dict[str, Any]:
        if self.eval is None:
            return {"samples": 0}
        identity = _identity(self.eval)
        task = self.eval.task
        if supports(task, HasEvalFingerprint):
            identity["fingerprint"] = str(task.eval_fingerprint())
        return identity


def _entry(kind: str, name: str, local_offset: int, length: int, placement: Placement | None) -> Entry:
    """The entry of a slice of this rank's part of a tensor."""
    if placement is None:
        return Entry(kind, name, local_offset, length)
    runs = placement.runs
    return Entry(kind, name, runs.whole_index(local_offset), length, runs if placement.run_count > 1 else None)


def _identity(loader: BatchLoader) -> dict[str, Any]:
    """What identifies a loader's samples, without the task's help."""
    samples = loader.samples
    if isinstance(samples, Stream):
        return {"samples": "a stream", "first sample": samples.first.digest}
    if isinstance(samples, Mix):
        return {"mix": str(samples), "samples": len(samples)}
    return {"samples": len(samples)}
