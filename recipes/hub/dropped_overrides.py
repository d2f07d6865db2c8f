"""The overrides of the run in `checkpoint.init_from`, which a new run does not inherit."""

import logging
from pathlib import Path

from gacc.launcher.config import saved
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.recipes.hub.overrides import KEY, Overrides, listed, parsed

log = logging.getLogger(__name__)


def warn_of_dropped(overrides: Overrides, init_run: Path | None, run_dir: Path | None) -> None:
    """Warns a new run of the keys that its first weights were trained with, and that it does not set."""
    if init_run is None or (run_dir is not None and run_folder.checkpoints(run_dir)):
        return
    try:
        earlier = saved.value(saved.read(init_run), KEY)
    except InputError:  # The weights need no config.yaml.
        return
    if not isinstance(earlier, dict):
        return
    names = {override.path[-1] for override in overrides}
    dropped = [override for override in parsed(earlier, None) if override.path[-1] not in names]
    if dropped:
        log.warning("%s was trained with %s, which this run does not set.", init_run, listed(dropped))
