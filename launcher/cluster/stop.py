"""Why a run stopped, which decides its exit status and whether SLURM requeues it."""

import os
from enum import StrEnum


class Status(StrEnum):
    """The word for a run's state, in its closing summary, in a sweep's table and in `gacc runs`."""

    SUBMITTED = "submitted"
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped early"
    UNFINISHED = "unfinished"
    DAMAGED = "damaged"


class StopReason(StrEnum):
    FINISHED = "finished"
    SIGNAL = "signal"
    PATIENCE = "patience"
    CALLBACK = "callback"

    @property
    def is_final(self) -> bool:
        """Whether the run is over. One that is not has been saved, and is requeued."""
        return self is not StopReason.SIGNAL

    @property
    def state(self) -> Status:
        if self is StopReason.FINISHED:
            return Status.FINISHED
        return Status.STOPPED if self.is_final else Status.UNFINISHED

    @property
    def status(self) -> int:
        return 0 if self.is_final else os.EX_TEMPFAIL
