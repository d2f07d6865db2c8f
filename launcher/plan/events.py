"""The record of one micro-batch's forward and backward, which `trace.py` makes and `replay.py` plays."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

Kind = Literal["enter", "leave", "read", "forward_end", "backward_start", "rewind", "write", "done", "backward_end"]
"""What an event marks.

- `enter`, `leave`: the call of a block or an embedding starts or ends.
- `read`: forward reads a parameter that is in no block.
- `rewind`: backward comes back to an earlier event.
- `write`, `done`: a parameter's gradient is written, or is complete.
- The others mark the ends of forward and backward.
"""


class Event(NamedTuple):
    kind: Kind
    subject: nn.Module | str | int | None = None
    """A module, a parameter's name, or the index of an event."""
    peak: int = 0
    """The most bytes of activations since the event before."""
    live: int = 0
    parked: int = 0
    """The bytes that have gone to host memory so far, under `offload.activations`."""
    sent: int = 0
    """The bytes of activations and gradients that have gone to other ranks so far, under the `parallel` keys."""


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    reached: Collection[str] | None = None
    """The parameters that backward reaches, if that is known before it runs."""
    kept: int = 0
    """Bytes that wait for backward."""
    parked: int = 0
    """Bytes that wait for backward in host memory, under `offload.activations`. They are not among the `kept`."""
    output: int = 0
    """Bytes that go on to the next pipeline stage."""
    rows: int = 0
    """Under `batch_loss`, the bytes of a whole update's rows."""

    def sent_by(self, kind: Kind) -> int:
        """The bytes sent up to the end of forward, or of backward."""
        return next(event.sent for event in self.events if event.kind == kind)
