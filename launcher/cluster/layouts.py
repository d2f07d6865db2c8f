"""Giving all of a job's ranks the layout that `launch.refit` has chosen, under gacc's launchers or under torchrun."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gacc.launcher.cluster.failure import Failure, RankFailed
from gacc.launcher.cluster.launchers import Launchers
from gacc.launcher.cluster.placement import Placement
from gacc.launcher.cluster.refit import Refitter
from gacc.launcher.cluster.refit_record import Record
from gacc.launcher.config import unset
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import GaccError
from gacc.launcher.io import run_folder
from gacc.launcher.io.streams import echo_stderr

if TYPE_CHECKING:
    from gacc.launcher.distributed.world import World


class Layouts:
    """The config of each attempt. Every launcher makes the same calls, and the first decides."""

    def __init__(self, launchers: Launchers, config: Config, placement: Placement, refits: bool) -> None:
        self.config = config
        self._launchers = launchers
        self._refits = refits
        if refits:
            self.config = unset.choose(config, launchers.from_first(lambda: self._begin(placement)))

    def _begin(self, placement: Placement) -> dict[str, Any]:
        self._refitter = Refitter(self.config, Record.read(self.config), placement.size, placement.local_size or 1)
        return self._refitter.values()

    def go_on(self, failure: Failure, may_restart: bool = False) -> bool:
        """Whether the job is to go on with another `config`. Raises if it needs one, and none is left.

        A request to stop does not end it here: the new ranks get that, and save, so the job can be requeued.
        """
        if not self._refits or failure.setback is None:
            return False
        self._launchers.next_attempt()
        values = self._launchers.from_first(lambda: self._refitter.go_on(failure, may_restart))
        if values is None:
            return False
        self.config = unset.choose(self.config, values)
        if self._launchers.is_first:
            saved = run_folder.checkpoints(Path(str(self.config.run.dir)))
            start = saved[0].name if saved else "the start"
            echo_stderr(f"gacc: {self._refitter.news}\ngacc: going on from {start} with {self._refitter.layout()}")
        return True


@contextlib.contextmanager
def noting_next_layout(config: Config, world: "World") -> Iterator[Config]:
    """Yields the config to run under torchrun. gacc cannot restart those ranks, so it notes the next layout."""
    if not config.launch.refit:
        yield config
        return
    record = world.broadcast_object(Record.read(config) if world.rank == 0 else Record())
    refitter = Refitter(config, record, world.size, world.local_size)
    try:
        yield unset.choose(config, refitter.values())
    except Exception as error:
        failure = Failure.of(error, world.rank)
        # Any other error may be only the echo of another rank's end.
        is_own = failure.setback is not None and (failure.setback.memory is not None or isinstance(error, GaccError))
        if not is_own or refitter.go_on(failure) is None:
            raise
        advice = (
            f"This run's next start takes {refitter.layout()}. Start it again with run.dir={config.run.dir}, "
            "or give torchrun --max-restarts."
        )
        raise RankFailed(replace(failure, status=1, message=f"{failure.message}\n{advice}", setback=None)) from error
