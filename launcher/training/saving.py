"""When a run saves a checkpoint."""

import time

from gacc.launcher.assembly.job import Job
from gacc.launcher.checkpoint.save import Saver
from gacc.launcher.cluster import setback
from gacc.launcher.io.progress import phase

_TITLE = "Saving a checkpoint"


class Saves:
    """One rank's saves. With no `saver`, as in a benchmark, nothing is written."""

    def __init__(self, job: Job, saver: Saver | None) -> None:
        self._job = job
        self._saver = saver
        self._saved_step = job.state.progress.step if job.is_resumed else None
        self._saved_at = time.monotonic()
        self.is_wanted = False
        """Whether a callback or a new best score has asked for a save."""

    def is_time(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed, by this rank's clock."""
        minutes = self._job.config.checkpoint.every_minutes
        if not minutes:
            return False
        return time.monotonic() - self._saved_at >= 60 * minutes

    @setback.during("saving")
    @phase(_TITLE)
    def start(self, again: bool = False) -> None:
        """Starts a save, once for a step unless `again`: a resume repeats any attempts that were skipped after it."""
        step = self._job.state.progress.step
        self.is_wanted = False
        self._job.changes.synchronize()
        if self._saver is not None and (again or self._saved_step != step):
            self._saver.start()
            self._saved_step = step
            self._saved_at = time.monotonic()

    @setback.during("saving")
    def ensure(self) -> None:
        """Returns when this step is saved. An earlier save of it that failed is made again."""
        self.start(again=self._saver is not None and self._saver.failed())
        self.wait()

    @setback.during("saving")
    @phase(_TITLE)
    def wait(self) -> None:
        """Lets a save that is under way complete."""
        if self._saver is not None:
            self._saver.wait()

    @setback.during("saving")
    def amend(self) -> None:
        """Writes the present progress into this step's checkpoint."""
        if self._saver is not None:
            self._saver.amend()

    @setback.during("saving")
    @phase(_TITLE)
    def finish(self) -> None:
        if self._saver is not None:
            self._saver.finish()

    def before_error(self) -> None:
        """Saves the updates that have been made, if there are any, before an error ends the run."""
        if self._saver is not None and self._job.state.progress.step:
            self.start()
            self.finish()
