"""Sharding stage 3: a bucket's weights are whole only while they are in use, and its gradient only until reduced."""

import binascii
import functools
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gacc.launcher.engine import markers
from gacc.launcher.engine.backward import install_direct_writes
from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout
from gacc.launcher.engine.loans import Loans
from gacc.launcher.engine.lockstep import BlockOrder
from gacc.launcher.engine.sharded_parameter import ShardedParameter
from gacc.launcher.engine.spans import Span, Spans, describe_keeping
from gacc.launcher.engine.storage import ShardedStorage, prefetches
from gacc.launcher.errors import InputError
from gacc.launcher.model.meta import replace_data

log = logging.getLogger(__name__)


class ShardedEngine(FlatEngine):
    """Gathers the sharded buckets as the model runs. The parameters that stay whole are a flat engine's, at stage 1."""

    def __init__(self, setup: Setup, layout: EngineLayout) -> None:
        shards = layout.shards
        assert shards is not None
        model, self._shards = setup.root.model, shards
        named = dict(model.named_parameters())
        self._members = [[named[tensor.name] for tensor in bucket.tensors] for bucket in shards.buckets]
        super().__init__(
            setup, layout.zero_stage, foreign={id(p) for each in self._members for p in each}, layout=layout
        )
        if note := shards.shortfall(setup.blocks):
            log.warning(note)

        self._storage = storage = ShardedStorage(setup, shards, self._on_gathered, self._was_changed)
        self._classes, on_result = [], torch.compiler.disable(self._pin_viewed)
        for index, members in enumerate(self._members):
            for name, view in storage.views(index).items():
                named[name].grad = None
                replace_data(named[name], view)
                self.watch.add(name, named[name], view)
            parts = {id(p): part for p, part in zip(members, storage.parts(index), strict=True)}
            on_read = functools.partial(torch.compiler.disable(self._read), index)
            attributes = {"on_read": on_read, "on_result": on_result, "parts": parts}
            self._classes.append(type("Parameter", (ShardedParameter,), attributes))
            storage.free(index)
        self.watch.aliases.short_lived = {whole.untyped_storage() for whole in storage.wholes}
        self._bucket_at = {whole.untyped_storage()._cdata: index for index, whole in enumerate(storage.wholes)}

        trained = {name: named[name] for name in storage.reducer.bucket_of}
        self._backward.add(trained, storage.reducer)
        if setup.config.bucket.direct:
            install_direct_writes(setup, self._backward.sinks)
        self.buckets, self.pieces = [*self.buckets, *shards.trained], self.pieces + storage.pieces

        keep = setup.config.sharding.keep_gathered
        self._spans = Spans(shards, storage, storage.reducer, prefetches(setup.config), keep, self._mark)
        self.loans = Loans(setup.mesh, shards, storage, self._spans, self.watch)
        self._markers: markers.Markers | None = None
        self._awaiting_backward: deque[tuple[list[Span], markers.Markers]] = deque()
        self._order = BlockOrder(self.group, setup.root, shards.blocks)
        # A pipeline's stages must agree on which micro-batches they run.
        self.lockstep = bool(shards.buckets) or setup.mesh.size("pipeline") > 1
        if shards.buckets:
            self._hook(setup.root)
        outside = f"; matrices outside them: {len(shards.outside)}" if shards.outside else ""
        kept = describe_keeping(keep)
        self.summary["sharding"] = f"stage 3, {len(shards.blocks)} blocks over {self.group.size} ranks{outside}{kept}"

    def _hook(self, root: nn.Module) -> None:
        eager: Callable[[Any], Any] = torch.compiler.disable
        root.register_forward_pre_hook(self._begin)
        root.register_forward_hook(self._end)
        for module in self._shards.modules:
            module.register_forward_pre_hook(eager(self._enter), prepend=True, with_kwargs=True)
            module.register_forward_hook(eager(self._leave))

    def _on_gathered(self, index: int, is_whole: bool) -> None:
        for parameter in self._members[index]:
            parameter.__class__ = nn.Parameter if is_whole else self._classes[index]

    def _was_changed(self, index: int) -> bool:
        names = self.watch.touched(tensor.name for tensor in self._shards.buckets[index].tensors)
        self.watch.settle(names)
        return bool(names) or self.loans.has_lent(index)  # A hook may also have written through NumPy.

    def keep_changes(self) -> None:
        self._storage.keep_changes()

    def _in_hook(self) -> bool:
        """Whether a callback is running, outside `run.call`."""
        return self.loans.is_open and not self._spans.in_forward

    def _begin(self, root: Any, _: object) -> None:
        self._markers = markers.Markers(root.device) if torch.is_grad_enabled() else None
        self._order.begin()
        # `batch_loss` runs forwards with no graph inside an update. All those outside one are in eval mode.
        self._spans.begin_forward(for_backward=self._markers is not None, in_update=root.training)

    def _enter(self, module: nn.Module, args: object, kwargs: object) -> None:
        if module not in self._shards.modules:  # A copy has the hooks of its original.
            return
        if self._in_hook():
            self.loans.request(self._shards.modules[module])
            return
        self._pin_viewed((args, kwargs))
        self._announce(self._shards.modules[module][0], module)
        self._spans.enter(module)

    def _leave(self, module: nn.Module, _: object, output: object) -> None:
        if module not in self._shards.modules or self._in_hook():
            return
        outputs = _dense(output)
        for tensor in (tensor for tensor in outputs if tensor.grad_fn):
            tensor.register_hook(functools.partial(self._differentiate, module))
        self._pin_viewed(outputs)
        self._spans.leave(module, torch.is_grad_enabled())
        self._order.leave(module)

    def _differentiate(self, module: nn.Module, _: Tensor) -> None:
        """Gathers weights again for a `torch.autograd.grad` inside the loss, which runs no markers."""
        for index in (*self._shards.modules[module], *sorted(self._shards.outside)) if self._spans.in_forward else ():
            self._read(index)

    def _read(self, index: int) -> None:
        if self._in_hook():
            self.loans.request([index])
            return
        self._announce(index, None)
        if self.loans.is_open:  # `run.call` may return a view of it.
            self.loans.lend([index])
        else:
            self._spans.use([index])

    def _end(self, *_: object) -> None:
        self._order.end()
        spans = self._spans.end_forward()
        if self._markers is not None:
            self._awaiting_backward.append((spans, self._markers))
            self.path = binascii.crc_hqx(str([span.buckets for span in spans]).encode(), self.path)

    def _mark(self, number: int) -> None:
        if self._markers is not None:
            self._markers.add(functools.partial(self._spans.rewind, number))

    def _announce(self, index: int, module: nn.Module | None) -> None:
        """Makes sure that the other ranks are about to gather the same bucket."""
        if self._spans.in_forward:
            self._order.enter(index, module)
        elif not self._spans.in_backward:
            raise InputError(
                f"{self._shards.buckets[index].tensors[-1].name} is read outside a forward or a callback's hook, where "
                "sharding.stage=3 holds only a shard of it. Name it in sharding.keep_whole, or use sharding.stage=2."
            )

    def _pin_viewed(self, value: object) -> None:
        storages = (tensor.untyped_storage()._cdata for tensor in _dense(value))
        self._spans.pin(self._bucket_at[key] for key in storages if key in self._bucket_at)

    def backward(self, output: Tensor | None, gradient: Tensor | None, last: bool) -> None:
        if output is None or not self._shards.buckets:
            return super().backward(output, gradient, last)
        spans, marks = self._awaiting_backward.popleft()
        self._spans.begin_backward(spans)
        with markers.in_order():
            super().backward(marks.join(output), gradient, last)
        return self._spans.end_backward()

    def local_gradients(self) -> dict[str, Tensor]:
        raise NotImplementedError("stage 3 keeps no unreduced gradients")

    def finish(self) -> set[str]:
        self._order.end_update()
        self._spans.end_update()
        return self._storage.reducer.finish() | super().finish()


def _dense(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if type(leaf) is Tensor and leaf.layout == torch.strided]
