"""The launchers of one job. Each starts its own ranks, and together they decide what happens next."""

from collections.abc import Callable
from typing import TypeVar, cast

from gacc.launcher.cluster import signals, slurm
from gacc.launcher.cluster.failure import Failure
from gacc.launcher.cluster.placement import Placement, inherited_placement

T = TypeVar("T")


def speaks_for_the_job() -> bool:
    """Whether this command is the one that prints, of those that srun or torchrun has started."""
    placement = inherited_placement()
    step = slurm.step()
    return (placement is None or placement.rank == 0) and (step is None or step.task == 0)


class Launchers:
    """The launchers of a job on one machine, which has just one. `srun.SrunLaunchers` is for several."""

    is_first = True
    is_alone = True

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every launcher and returns all the results, which must be JSON. If one fails, all do."""
        return [work()]

    def place(self, count: Callable[[], int]) -> list[Placement]:
        """This launcher's ranks, given how many it wants."""
        size = count()
        return [Placement(rank, size, rank, size) for rank in range(size)]

    def for_attempt(self, placement: Placement) -> Placement:
        return placement

    def failure_elsewhere(self) -> Failure | None:
        return None

    def first_failure(self, failure: Failure) -> Failure:
        """The failure that the whole job reports for this attempt."""
        return failure

    def restart(self) -> bool:
        """Begins another attempt, if every launcher is there and none was asked to stop."""
        return not signals.stop_requested()

    def next_attempt(self) -> None:
        """Begins another attempt, and asks no other launcher."""

    def from_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first launcher, and gives all of them its result or its failure."""
        return cast(T, self.gather(lambda: work() if self.is_first else None)[0])
