"""What the launcher asks of a task: the five methods in `protocol.py`, and the optional ones in `abilities.py`."""

from gacc.launcher.task.abilities import packed_lengths, pads
from gacc.launcher.task.calls import as_number, forward_name, has_batch_loss, has_method, takes
from gacc.launcher.task.protocol import (
    NO_GRADIENT,
    Batch,
    Divisible,
    Gather,
    Mixture,
    Split,
    Task,
    TokenWise,
    Vocabulary,
)

__all__ = [
    "NO_GRADIENT",
    "Batch",
    "Divisible",
    "Gather",
    "Mixture",
    "Split",
    "Task",
    "TokenWise",
    "Vocabulary",
    "as_number",
    "forward_name",
    "has_batch_loss",
    "has_method",
    "packed_lengths",
    "pads",
    "takes",
]
