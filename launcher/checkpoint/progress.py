"""How far a run has come. With the seed, this also fixes the data order and every random draw."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    attempt: int = 0
    step: int = 0
    position: int = 0
    """Samples taken from the stream."""
    trained: int = 0
    """Samples that were in applied updates."""
    inherited_steps: int = 0
    """Updates that the moments had seen before this run, through `checkpoint.init_moments`."""

    skips: int = 0
    """Attempts in a row that overflowed."""
    hopeless: int = 0
    """Overflows in a row that no smaller scale could mend."""
    empty: int = 0
    """Attempts in a row with no loss terms."""

    loss: float | None = None
    evaluated: int = 0
    """The step that `scores` is from."""
    scores: dict[str, float | None] = field(default_factory=dict)
    best: float | None = None
    """The best `eval.metric` so far."""
    best_step: int | None = None
    waited: int = 0
    """Evaluations since the best one."""
    stopped: str | None = None
    """Why the run has been ended for good, whatever updates are left."""
    stopped_by: str | None = None
    """The key that ended it: `eval.patience` or `callbacks.NAME`."""
    scored_from: int = 0
    """The first step that is scored on the present evaluation data."""

    def forget_best(self) -> None:
        self.best = None
        self.best_step = None
        self.waited = 0

    def forget_stop(self) -> None:
        self.stopped = None
        self.stopped_by = None
