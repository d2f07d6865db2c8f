"""What a run reports. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from gacc.launcher.cluster.stop import StopReason

Row = dict[str, Any]
"""One line of `metrics.jsonl`: an attempted update (`kind` is `train`), an evaluation (`eval`), or what a callback
logged at the start or the end (`log`)."""

KEY_FIELDS = ("kind", "attempt", "step")
"""The fields that only say which row it is."""


@dataclass(frozen=True)
class Plan:
    """The summary that a run opens with."""

    folder: Path
    steps: int
    """Updates that the whole run applies."""
    first_step: int
    lines: dict[str, str]
    """Label to text, in the order shown."""
    epoch_samples: int | None = None
    """The samples in an epoch. None for a stream."""
    first_sample: int = 0
    """The samples that the run has drawn before this start."""


Offer = Literal["chat", "generate", "adapter", "best"]


@dataclass(frozen=True)
class Outcome:
    step: int
    finished: bool = True
    loss: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    """The last evaluation: `eval_loss` and the task's own metrics."""
    stop_reason: StopReason = StopReason.FINISHED
    """Why the run stopped. `finished` repeats its `is_final`."""
    samples: list[Row] = field(default_factory=list)
    """In `gacc eval`, each of `eval.prompts` with its `text`."""
    folder: Path | None = field(default=None, compare=False)
    """The run folder."""
    best: float | None = None
    """The best `eval.metric` so far."""
    lines: dict[str, str] = field(default_factory=dict)
    """More lines for the closing report: why the run ended early, and its best score."""
    offers: frozenset[Offer] = field(default=frozenset(), compare=False, repr=False)
    """The commands and flags that suit the trained model, for the last lines of `gacc train`. Loggers get none."""


class Logger(Protocol):
    """Receives a run's rows, on rank 0."""

    def open(self, plan: Plan) -> None: ...

    def write(self, row: Row) -> None: ...

    def close(self, outcome: Outcome | None) -> None:
        """Ends the run. `outcome` is None if it failed."""
