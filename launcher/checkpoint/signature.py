"""A task's optional `signature()`: the settings that change what weights mean but not their shapes."""

from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.config.schema import TASK_SETTINGS
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.task.abilities import HasSignature, supports


def of(task: object) -> dict[str, str]:
    if not supports(task, HasSignature):
        return {}
    return {str(key): str(value) for key, value in task.signature().items()}


def require_same(task: object, reader: Reader) -> None:
    """Refuses a checkpoint with another signature, whose weights would load and then compute nonsense."""
    saved = reader.manifest.signature
    if not saved:
        return
    for key, now in of(task).items():
        if saved.get(key, now) == now:
            continue
        if key not in TASK_SETTINGS.asset_keys:
            raise InputError(f"The weights in {reader.folder} are for {key}={saved[key]}, not {now}. Change it back.")
        run = run_folder.run_of(reader.folder)
        asset = key.rpartition(".")[2]
        fix = f"Set {key}={run}." if run else f"Put it back in its run's checkpoints/, which kept the {asset}."
        raise InputError(f"The checkpoint {reader.folder} was trained with another {asset}. {fix}")
