"""Lending stage 3's weights to the callbacks, whole, until their round of hooks ends.

Gathering is a collective, and a hook may read a weight on one rank only. So a rank that wants a bucket tells the other
hosts, and a rank that has run its hooks goes on serving those requests until every rank has.
"""

import contextlib
import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gacc.launcher.distributed.mesh import SHARDS, Mesh
from gacc.launcher.engine.gathered import GatheredBuckets
from gacc.launcher.engine.shard_layout import ShardLayout
from gacc.launcher.engine.spans import Spans
from gacc.launcher.engine.watch import WeightWatch
from gacc.launcher.errors import InputError
from gacc.ops.torch_private import storage_users

T = TypeVar("T")

_PAUSES_S = (0, 0.01, 0.1, 2)
"""Waits for a view to go away. A collective that a hook called releases its tensor later, on a thread of its own."""


@dataclass(frozen=True)
class _Request:
    buckets: Sequence[int]


class Loans:
    def __init__(
        self, mesh: Mesh, layout: ShardLayout, gathered: GatheredBuckets, spans: Spans, watch: WeightWatch
    ) -> None:
        self._world = mesh.world
        self._ranks = mesh.group(*SHARDS[None]).ranks
        self._layout = layout
        self._gathered = gathered
        self._spans = spans
        self._watch = watch
        self._on_loan: dict[int, int] = {}
        """For each bucket on loan, the number of tensors that shared its memory before the loan."""
        self.is_open = False

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Encloses one round of hooks."""
        self.is_open = True
        yield
        self.is_open = False
        self._spans.end_loans()
        returned = self._on_loan
        self._on_loan = {}
        for index, users in returned.items():
            self._require_no_view(index, users)

    def lend(self, buckets: Sequence[int]) -> None:
        """Gathers buckets that all the ranks want."""
        for index in buckets:
            self._on_loan.setdefault(index, self._count_users(index))
        self._spans.lend(buckets)

    def request(self, buckets: Sequence[int]) -> None:
        """Gathers buckets that perhaps only this rank wants."""
        if not self._on_loan.keys() >= set(buckets):
            self._exchange(_Request(buckets))

    def meet(self, value: T) -> list[T]:
        """Every rank's `value`, once no rank wants another bucket."""
        while True:
            posts = self._exchange(value)
            if not any(isinstance(post, _Request) for post in posts):
                return posts

    def finish(self, value: T) -> list[T]:
        """`meet`, after the last hook. A weight that one rank changed counts as changed on all, as by a broadcast."""
        lent = (tensor.name for index in self._on_loan for tensor in self._layout.buckets[index].tensors)
        posts = self.meet((value, self._watch.touched(lent)))
        for rank in self._ranks:
            _, changed = posts[rank]
            self._watch.mark(changed)
        return [rank_value for rank_value, _ in posts]

    def has_lent(self, index: int) -> bool:
        return index in self._on_loan

    def _exchange(self, post: object) -> list[Any]:
        """Sends a value or a request to all ranks, and lends the buckets that this rank's group has requested."""
        posts: list[Any] = self._world.gather(post)
        requests = [posts[rank] for rank in self._ranks if isinstance(posts[rank], _Request)]
        self.lend(sorted({index for request in requests for index in request.buckets}))
        return posts

    def _count_users(self, index: int) -> int:
        return storage_users(self._gathered.wholes[index])

    def _require_no_view(self, index: int, users: int) -> None:
        for pause in _PAUSES_S:
            if self._count_users(index) > users:
                gc.collect()
                time.sleep(pause)
        if self._count_users(index) > users:
            raise InputError(
                f"A callback keeps a view of {self._layout.buckets[index].tensors[0].name} or another weight of its "
                "block, such as its .data or a state_dict(), and sharding.stage=3 frees those when the hook ends. "
                "Keep the parameter itself or a .clone(), or name it in sharding.keep_whole."
            )
