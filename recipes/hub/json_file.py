"""Reading a settings file of a model or an adapter."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError


def read(path: Path, refusal: Callable[[str], InputError]) -> dict[str, Any]:
    """The file's JSON object. `refusal` makes the error for a problem, which names the key that led here."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise refusal(f"cannot read {path}: {error}.") from None
    if not isinstance(found, dict):
        raise refusal(f"{path} does not hold a JSON object.")
    return found
