"""Model and tokenizer files, from a local folder or the Hugging Face hub."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.paths import expanded
from gacc.recipes.files import write_atomically

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT_SECONDS = 20


def local(name: str, key: str) -> Path:
    """`name` as a path that can be looked for, whether or not it exists."""
    try:
        (path := expanded(name)).exists()
    except OSError as error:
        raise InputError(f"{key}={name} cannot be read: {error.strerror}.") from None
    return path


def fetch(name: str, patterns: list[str], key: str) -> Path:
    """A folder with those of `name`'s files that match `patterns`. `key` is the config key that named it.

    Files that were fetched once are used again without asking the hub, so compute nodes need no network.
    """
    if (folder := local(name, key)).is_dir():
        return folder
    from huggingface_hub import constants

    if folder.exists() or not _NAME.fullmatch(name):
        raise InputError(
            f"{key}={name} is neither a local folder nor a hub name such as google-bert/bert-base-uncased."
        )
    asked = json.dumps([constants.HF_HUB_CACHE, name, sorted(patterns)])
    receipt = Path(constants.HF_ASSETS_CACHE, "gacc", f"{hashlib.sha256(asked.encode()).hexdigest()[:32]}.json")
    return _fetched_before(receipt) or _download(name, patterns, key, receipt)


def _fetched_before(receipt: Path) -> Path | None:
    """The hub's own cache cannot tell whether a snapshot has all of the files; a receipt lists them."""
    with contextlib.suppress(OSError, ValueError):
        folder, *files = json.loads(receipt.read_text())
        if files and all(Path(folder, file).exists() for file in files):
            return Path(folder)
    return None


def _download(name: str, patterns: list[str], key: str, receipt: Path) -> Path:
    from huggingface_hub import model_info, snapshot_download

    try:
        model_info(name, timeout=_TIMEOUT_SECONDS)  # A download has no limit on its first wait.
        folder = Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The classes depend on the version of the hub's HTTP client.
        with contextlib.suppress(OSError):
            folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
            if _matching(folder, patterns):
                return folder
        raise InputError(
            f"{key}={name} is not a local folder, and {why_not(error)}. Check the name. With no network, run "
            f"`gacc prepare` first on a machine that has one and shares HF_HOME, or copy the files to a local "
            f"folder and set {key}=FOLDER."
        ) from None
    with contextlib.suppress(OSError):
        write_atomically(receipt, json.dumps([str(folder), *_matching(folder, patterns)]))
    return folder


def why_not(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the hub does not have it, or wants a login (HTTP {status}; HF_TOKEN sets one)"
    return f"it could not be fetched from the hub ({type(error).__name__}: {first_line(error)})"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
