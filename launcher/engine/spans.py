"""When stage 3 gathers, frees and reduces each bucket. Nothing here touches a model, so `gacc plan` replays it.

A forward is a sequence of spans: stretches in which the same buckets are in use, such as one block's call. Backward
takes them in reverse. Every collective follows from that sequence alone, never from which parameters a rank used.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import nn

from gacc.launcher.engine.reduction import SpanReducer
from gacc.launcher.engine.shard_layout import ShardLayout


class Weights(Protocol):
    def hold(self, needed: Sequence[int], ahead: Sequence[int] = ()) -> None:
        """Gathers the buckets that are `needed`, and starts on those `ahead`."""

    def release(self, needed: Sequence[int] = (), ahead: Sequence[int] = ()) -> None:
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
        self, layout: ShardLayout, weights: Weights, reducer: SpanReducer, prefetch: bool, mark: Callable[[int], None]
    ) -> None:
        """`mark(n)` is called as span n ends. Backward must call `rewind(n)` when it comes back to that point."""
        self._layout, self._weights, self._reducer = layout, weights, reducer
        self._prefetch, self._mark = prefetch, mark
        self._spans: list[Span] = []
        self._open = Span()
        self._pinned: list[int] = []
        self._last_forward: list[Span] = []
        self._last_use: dict[int, int] = {}
        """For each matrix outside the blocks, the last span that used it in the last forward."""
        self.in_forward = self.in_backward = False

    def begin_forward(self) -> None:
        self._weights.release()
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
            self._weights.release(self._open.buckets + self._pinned, ahead + self._used_again())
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
        self._weights.release(self._pinned, self._foreseen(0) + self._used_again())

    def end_forward(self, for_backward: bool) -> list[Span]:
        """Returns the forward's spans. The last one's weights stay if backward is to start with them."""
        self._weights.release(self._open.buckets + self._pinned if for_backward else ())
        self._close()
        self._last_forward, self.in_forward = self._spans, False
        outside = self._layout.outside
        self._last_use = {i: number for number, span in enumerate(self._spans) for i in span.buckets if i in outside}
        return self._spans

    def begin_backward(self, spans: Sequence[Span]) -> None:
        self._spans, self._open, self.in_backward = list(spans), Span(), True

    def rewind(self, number: int) -> None:
        """Reduces the span that backward has just left, and gathers span `number`."""
        span, self._spans = self._spans[number], self._spans[:number]
        needed = (span.buckets if span.gathers else []) + span.pinned
        # A vocabulary's weights and gradient together make the peak, so nothing is gathered beside them.
        has_room = self._prefetch and not any(map(self._reducer.is_oversized, needed))
        ahead = self._spans[-1].buckets if has_room and self._spans and self._spans[-1].gathers else []
        self._weights.release(needed, ahead)
        self._reducer.reduce(self._open.buckets)
        self._open = Span(list(span.buckets) if span.reduces else [])
        self._weights.hold(needed, ahead)

    def end_backward(self) -> None:
        self._weights.release()
        self._reducer.reduce(self._open.buckets)
        self.in_backward = False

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
            self._mark(len(self._spans) - 1)
        self._open = Span()
