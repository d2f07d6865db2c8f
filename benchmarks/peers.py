"""Other trainers, each as its own documentation recommends, with the choices that may make it faster."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.teams import COMPILED, Step
from benchmarks.workload import LR, Workload, decay_groups
from gacc.launcher.distributed.world import World

Batch = dict[str, Tensor]


class Work(Protocol):
    def model(self) -> nn.Module: ...

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def micro_batches(self, update: int, rank: int, ranks: int) -> list[Batch]: ...

    def count(self, batch: Batch) -> int: ...

    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...


class WithLoss(nn.Module):
    """A model and its summed loss, so that the compiler gets both in one graph."""

    def __init__(self, work: Work, compiled: bool) -> None:
        super().__init__()
        self.model = work.model()
        self.loss = work.loss
        if compiled:
            self.compile()

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch)


def _stepper(work: Work, world: World, update: Callable[[list[Batch]], list[Tensor]]) -> Step:
    updates = itertools.count()

    def step() -> float:
        batches = work.micro_batches(next(updates), world.rank, world.size)
        loss = torch.stack(update(batches)).mean()
        if world.size > 1:
            dist.all_reduce(loss)
        return loss.item() / world.size

    return step


def _loop(
    work: Work, world: World, model: nn.Module, optimizer: Any, no_sync: Callable[[], Any] = contextlib.nullcontext
) -> Step:
    """The usual loop. All of an update's micro-batches but the last run under `no_sync`."""
    parameters = list(model.parameters())

    def update(batches: list[Batch]) -> list[Tensor]:
        losses = []
        for batch in batches:
            is_last = batch is batches[-1]
            context = contextlib.nullcontext() if is_last else no_sync()
            with context:
                loss = model(batch) / work.count(batch)
                (loss / len(batches)).backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return losses

    return _stepper(work, world, update)


@dataclass
class PlainLoop:
    work: Work
    compiled: bool = False

    choices = (COMPILED,)

    def __call__(self, world: World) -> Step:
        model = WithLoss(self.work, self.compiled)
        return _loop(self.work, world, model, self.work.optimizer(model))


@dataclass
class Ddp:
    work: Work
    optimizer: str = "adamw"
    compiled: bool = False
    bucket_mb: int = 25

    choices = ({f"buckets of {size} MB": {"bucket_mb": size} for size in (1, 200)}, COMPILED)

    def __call__(self, world: World) -> Step:
        inner = WithLoss(self.work, self.compiled)
        model = DistributedDataParallel(inner, gradient_as_bucket_view=True, bucket_cap_mb=self.bucket_mb)
        model.broadcast_buffers = False
        return _loop(self.work, world, model, self._optimizer(model), model.no_sync)

    def _optimizer(self, model: nn.Module) -> Any:
        groups = decay_groups(model)
        if self.optimizer == "timm":
            from timm.optim import Lamb

            return Lamb(groups, LR, always_adapt=True, max_grad_norm=None)
        if self.optimizer == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, parameters_as_bucket_view=True, lr=LR, fused=True)
        return self.work.optimizer(model)


def _by_parts(work: Workload, compiled: bool) -> Any:
    """The model with its blocks and its cross-entropy compiled apart, since hooks that gather weights break a graph."""
    model: Any = WithLoss(work, compiled=False)
    if compiled:
        work.summed = torch.compile(work.summed)
        for block in model.model.bert.encoder.layer:
            block.compile()
    return model


@dataclass
class Fsdp:
    work: Workload
    compiled: bool = False
    reduces_once: bool = False

    choices = ({"one reduction an update": {"reduces_once": True}}, COMPILED)

    def __call__(self, world: World) -> Step:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = _by_parts(self.work, self.compiled)
        mesh = init_device_mesh("cpu", (world.size,))
        for module in (*model.model.bert.encoder.layer, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True).set_force_sum_reduction_for_comms(True)

        @contextlib.contextmanager
        def no_sync() -> Iterator[None]:
            model.set_requires_gradient_sync(not self.reduces_once)
            yield
            model.set_requires_gradient_sync(True)

        return _loop(self.work, world, model, self.work.optimizer(model), no_sync)


@dataclass
class DeepSpeed:
    work: Workload
    zero_stage: int
    compiled: bool = False
    bucket_numel: int = 2**24

    choices = ({"buckets of 8 MB": {"bucket_numel": 2**21}, "buckets of 128 MB": {"bucket_numel": 2**25}}, COMPILED)

    def __call__(self, world: World) -> Step:
        place = {"RANK": world.rank, "LOCAL_RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_SIZE": world.size}
        os.environ.update({name: str(value) for name, value in place.items()}, DS_ACCELERATOR="cpu")
        import deepspeed

        make_model = _by_parts if self.zero_stage == 3 else WithLoss
        model = make_model(self.work, self.compiled)
        config = {
            "train_micro_batch_size_per_gpu": self.work.micro_batch,
            "gradient_accumulation_steps": self.work.steps,
            "gradient_clipping": 1.0,
            "zero_optimization": {
                "stage": self.zero_stage,
                "reduce_bucket_size": self.bucket_numel,
                "allgather_bucket_size": 2 * self.bucket_numel,
            },
        }
        optimizer = self.work.optimizer(model)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)

        def update(batches: list[Batch]) -> list[Tensor]:
            losses = []
            for batch in batches:
                loss = engine(batch) / self.work.count(batch)
                engine.backward(loss)
                engine.step()
                losses.append(loss.detach())
            return losses

        return _stepper(self.work, world, update)
