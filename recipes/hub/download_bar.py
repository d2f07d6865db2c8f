"""A download's progress as one of gacc's bars. The hub's own are three for each call, and stay on the screen."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from gacc.launcher.io.progress import measured


@contextlib.contextmanager
def shown(name: str) -> Iterator[type]:
    """Yields a `tqdm_class` for `snapshot_download`."""
    from huggingface_hub.utils.tqdm import tqdm

    most_bytes = 0

    class Forwarding(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **kwargs: Any) -> None:
            nonlocal most_bytes
            if self.unit == "B" and self.total:  # The hub counts bytes twice: as they arrive, and as they are written.
                most_bytes = max(most_bytes, int(self.n))
                report(most_bytes, int(self.total))

    with measured(f"Downloading {name}") as report:
        yield Forwarding
