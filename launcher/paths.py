"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """As in a shell, `~name` stays as it is when there is no such user. pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
