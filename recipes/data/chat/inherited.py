"""What a new run on conversations takes from the run in `checkpoint.init_from`, whose weights learnt its template."""

import logging
from pathlib import Path

from gacc.launcher.config import saved
from gacc.launcher.errors import InputError
from gacc.recipes.data.run_assets import RunAssets
from gacc.recipes.settings import Data

log = logging.getLogger(__name__)


def template_run(init_run: Path) -> str | None:
    """`init_run` as a value of `data.chat_template`, if it was trained on conversations."""
    if RunAssets(init_run, {}).day() is None:
        return None
    return str(init_run.absolute())


def warn_of_dropped_variables(data: Data, init_run: Path) -> None:
    try:
        earlier = saved.value(saved.read(init_run), "data.template_args")
    except InputError:  # The weights need no config.yaml.
        return
    if not isinstance(earlier, dict):
        return
    for name, value in earlier.items():
        if value is not None and name not in data.template_args:
            log.warning("%s was trained with data.template_args.%s, which this run does not set.", init_run, name)
