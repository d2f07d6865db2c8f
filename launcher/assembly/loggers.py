"""Building the trackers and the user's own logger."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.config.load import to_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.report.records import Logger
from gacc.launcher.report.trackers import TensorBoard, WeightsAndBiases

_SECRET = re.compile(
    r"(.*[_-])?(password|passwd|secret|credentials?|(api|access|secret|private)[_-]?key)|"
    r"((.*[_-])?(hf|hub|api|auth|access|bearer)[_-])?token",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_HIDDEN = "(hidden)"


def _without_secrets(value: Any, key: str = "") -> Any:
    """A config for a service outside the machine. `slurm.setup` is shell code, which often exports a token."""
    is_secret = key == "slurm.setup" or _SECRET.fullmatch(key.rpartition(".")[2]) is not None
    if is_secret and value and not isinstance(value, bool):
        return _HIDDEN
    if isinstance(value, dict):
        return {name: _without_secrets(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key) for item in value]
    return _LOGIN.sub(_HIDDEN, value) if isinstance(value, str) else value


def build_loggers(config: Config, rank: int) -> list[Logger]:
    """Rank 0's loggers. Every rank calls this, so that all of them stop if a package is missing."""
    for package in ("tensorboard", "wandb"):
        if getattr(config.log, package) and find_spec(package) is None:
            raise InputError(
                f"log.{package} needs the {package} package. In gacc's folder, run `pip install '.[{package}]'`."
            )
    if rank != 0:
        return []
    loggers: list[Logger] = []
    if config.log.tensorboard:
        loggers.append(TensorBoard(config.log.name))
    if config.log.wandb:
        loggers.append(WeightsAndBiases(config.log.wandb, _without_secrets(to_dict(config)), config.log.name))
    if config.logger is not None:
        loggers.append(instantiate(config.logger, "logger", run_dir=Path(str(config.run.dir))))
    return loggers
