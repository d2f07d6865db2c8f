"""The command, its config, and the training loop that it assembles."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gacc.launcher.commands.python import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    """Imports `train` when it is asked for, so that the command starts without torch."""
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gacc.launcher.commands.python import train

    return train
