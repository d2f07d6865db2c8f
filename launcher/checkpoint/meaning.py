"""What weights mean beyond their shapes, which a task states in its optional `signature()`."""

from typing import Any

from gacc.launcher import run_layout
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.errors import InputError
from gacc.launcher.task import has_method

TOKENIZER = "data.tokenizer"


def signature(task: Any) -> dict[str, str]:
    return {str(key): str(value) for key, value in task.signature().items()} if has_method(task, "signature") else {}


def require_same(task: Any, reader: Reader) -> None:
    """Weights would load under another tokenizer or number of heads, and compute nonsense."""
    saved = reader.manifest.signature
    for key, now in signature(task).items() if saved else ():
        if saved.get(key, now) == now:
            continue
        if key != TOKENIZER:
            raise InputError(f"The weights in {reader.folder} are for {key}={saved[key]}, not {now}. Change it back.")
        run = run_layout.run_of(reader.folder)
        fix = f"Set {TOKENIZER}={run}." if run else "Put it back in its run's checkpoints/, which kept the tokenizer."
        raise InputError(f"The checkpoint {reader.folder} was trained with another tokenizer. {fix}")
