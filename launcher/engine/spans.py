"""When stage 3 gathers, frees and reduces each bucket. Nothing here touches a model, so `gacc plan` replays it.

A forward is a sequence of spans: stretches in which the same buckets are in use, such as one block's call. Backward
takes them in reverse. Every collective follows from that sequence alone, never from which parameters a rank used.

A bucket that `sharding.keep_gathered` keeps is treated like one gathered ahead: it has its values, but its next read is
noticed. So the spans, and with them the reductions, are the same whatever is kept.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from torch import nn

from gacc.launcher.engine.reduction import SpanReducer
from gacc.launcher.engine.shard_layout import ShardLayout

Keep = Literal["none", "backward", "update"]
"""Until when a bucket stays gathered after its span of a forward."""


def describe_keeping(keep: Keep) -> str:
    """The end of the plan's line on sharding."""
    until = {"backward": "their backward", "update": "the update ends"}
    return f"; weights stay gathered until {until[keep]}" if keep in until else ""


class Weights(Protocol):
    def hold(self, needed: Sequence[int], ahead: Sequence[int] = ()) -> None:
        """Gathers the buckets that are `needed`, and starts on those `ahead`."""

    def release(self, needed: Collection[int] = (), ahead: Collection[int] = ()) -> None:
        """Frees all the other buckets. Those `ahead` keep their values, but their next read is noticed again."""


@dataclass
class Span:
    buckets: list[int] = field(default_factory=list)
    gathers: bool = True
    """Whether backward reads the weights. An embedding's lookup does not."""
    reduces: bool = True
    pinned: list[int] = field(default_factory=list)
    """Buckets of earlier spans, views of which may be in use."""


class Spans:
    def __init__(
        self,
        layout: ShardLayout,
        weights: Weights,
        reducer: SpanReducer,
        prefetch: bool,
        keep: Keep,
        mark: Callable[[int], None],
    ) -> None:
        """`mark(n)` is called as span n ends. Backward must call `rewind(n)` when it comes back to that point."""
        self._layout, self._weights, self._reducer = layout, weights, reducer
        self._prefetch, self._keep, self._mark = prefetch, keep, mark
        self._spans: list[Span] = []
        self._open = Span()
        self._pinned: list[int] = []
        self._lent: list[int] = []
        self._last_forward: list[Span] = []
        self._last_use: dict[int, int] = {}
        """For each matrix outside the blocks, the last span that used it in the last forward."""
        self._kept: Counter[int] = Counter()
        """For each bucket, the spans that keep it. In a pipeline, those are of several forwards."""
        self._kept_after_backward: Counter[int] = Counter()
        self._forward_keeps = self._for_backward = False
        self.in_forward = self.in_backward = False

    def begin_forward(self, for_backward: bool, in_update: bool) -> None:
        """Starts a forward. One that is not `in_update` keeps nothing, since the shards may change after it."""
        self._for_backward = for_backward
        self._forward_keeps = {"none": False, "backward": for_backward, "update": in_update}[self._keep]
        self._release()
        self._spans, self._open, self._pinned, self.in_forward = [], Span(), [], True

    def use(self, buckets: Sequence[int]) -> None:
        """Gathers buckets until the present span ends."""
        new = [index for index in dict.fromkeys(buckets) if index not in self._open.buckets]
        if self.in_backward:  # A recomputed block. If its first run had no graph, no span reduces it.
            self._weights.hold(buckets)
            self._open.buckets += [index for index in new if not any(index in s.buckets for s in self._reducing())]
        elif new:
            self._open.buckets += new
            ahead = self._foreseen(1)
            self._release(self._open.buckets + self._pinned, ahead + self._used_again())
            self._weights.hold(self._open.buckets, ahead)

    def pin(self, buckets: Iterable[int]) -> None:
        """Keeps gathered buckets for the rest of this forward, since views of them have got out."""
        self._pinned += [index for index in buckets if self.in_forward and index not in self._pinned]

    def enter(self, module: nn.Module) -> None:
        if not self.in_backward:
            self._close()
        self.use(self._layout.modules[module])

    def leave(self, module: nn.Module, has_graph: bool = True) -> None:
        if self.in_backward:
            return
        self._open.gathers, self._open.reduces = has_graph and module not in self._layout.lookups, has_graph
        self._close()
        self._release(self._pinned, self._foreseen(0) + self._used_again())

    def end_forward(self) -> list[Span]:
        """Returns the forward's spans. The last one's weights stay if backward is to start with them."""
        needed = self._open.buckets + self._pinned if self._for_backward else []
        self._close()
        self._release(needed)
        self._last_forward, self.in_forward = self._spans, False
        outside = self._layout.outside
        self._last_use = {i: number for number, span in enumerate(self._spans) for i in span.buckets if i in outside}
        return self._spans

    def begin_backward(self, spans: Sequence[Span]) -> None:
        self._spans, self._open, self.in_backward = list(spans), Span(), True
        ending = (index for span in spans for index in span.buckets) if self._keep == "backward" else ()
        self._kept_after_backward = self._kept - Counter(ending)

    def rewind(self, number: int) -> None:
        """Reduces the span that backward has just left, and gathers span `number`."""
        span, self._spans = self._spans[number], self._spans[:number]
        needed = (span.buckets if span.gathers else []) + span.pinned
        # A vocabulary's weights and gradient together make the peak, so nothing is gathered beside them.
        has_room = self._prefetch and not any(map(self._reducer.is_oversized, needed))
        ahead = self._spans[-1].buckets if has_room and self._spans and self._spans[-1].gathers else []
        # A span with no graph may be a reentrant checkpoint's, which runs again only after its marker.
        if self._keep == "backward" and span.reduces:
            self._kept -= Counter(span.buckets)
        self._release(needed, ahead)
        self._reducer.reduce(self._open.buckets)
        self._open = Span(list(span.buckets) if span.reduces else [])
        self._weights.hold(needed, ahead)

    def end_backward(self) -> None:
        self._kept = self._kept_after_backward
        self._release()
        self._reducer.reduce(self._open.buckets)
        self.in_backward = False

    def end_update(self) -> None:
        """Frees every bucket. Call it before the shards change, whether or not the update is applied."""
        self._kept = Counter()
        self._release()

    def lend(self, buckets: Sequence[int]) -> None:
        """Gathers buckets between two updates, until `end_loans`."""
        self._lent += buckets
        self._weights.hold(buckets)

    def end_loans(self) -> None:
        self._lent = []
        self._release()

    def _release(self, needed: Sequence[int] = (), ahead: Sequence[int] = ()) -> None:
        self._weights.release({*needed, *self._lent}, {*ahead, *self._kept})

    def _reducing(self) -> Iterable[Span]:
        return (span for span in self._spans if span.reduces)

    def _foreseen(self, offset: int) -> list[int]:
        """The buckets that the last forward used `offset` spans on from here."""
        number = len(self._spans) + offset
        return self._last_forward[number].buckets if self._prefetch and number < len(self._last_forward) else []

    def _used_again(self) -> list[int]:
        """Matrices such as a tied embedding. Keeping one for the head adds little to the peak, which comes there."""
        return [index for index, number in self._last_use.items() if number >= len(self._spans)]

    def _close(self) -> None:
        if self._open.buckets or self._pinned:
            self._spans.append(replace(self._open, pinned=list(self._pinned)))
            self._kept.update(self._open.buckets if self._forward_keeps else ())
            self._mark(len(self._spans) - 1)
        self._open = Span()
