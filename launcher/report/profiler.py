"""A `torch.profiler` trace of a few updates."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from gacc.launcher.config.schema import Profile
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files
from gacc.launcher.io.files import atomic_path
from gacc.launcher.io.trace import phase

log = logging.getLogger(__name__)


class Profiler:
    """Traces `profile.steps` attempts, from `profile.after` on; earlier if the run has too few left."""

    def __init__(
        self, settings: Profile, left: int, path: Path, device: torch.device, wait: Callable[[], None]
    ) -> None:
        """Takes a `wait` for all transfers, since one that outlives the profiler corrupts its memory."""
        self._wait = wait
        self._path = path
        self._first = max(min(settings.after, left - settings.steps), 0)
        self._last = self._first + settings.steps - 1
        self._seen = -1
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        self._profiler: torch.profiler.profile | None = None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        self._seen += 1
        is_wanted = self._first <= self._last
        if is_wanted and self._seen == self._first:
            self._profiler = torch.profiler.profile(activities=self._activities)
            self._profiler.start()
        with phase("update"):
            yield
        if self._seen == self._last:
            self.close()

    def close(self) -> None:
        if self._profiler is not None:
            self._wait()
            self._profiler.stop()
            try:
                run_files.require_free(self._path.parents[1], [self._path])
                with atomic_path(self._path) as draft:
                    self._profiler.export_chrome_trace(str(draft))
                log.info("Wrote the trace %s", self._path)
            except (OSError, RuntimeError, InputError) as error:
                log.warning("The trace %s was not written: %s", self._path, error)
            self._profiler = None
