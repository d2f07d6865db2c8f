"""Model and tokenizer files, from a local folder or the Hugging Face hub."""

import contextlib
import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import file_lock, write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.hub import locations

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PARAMETER = re.compile(r";\s*(\w+)\s*=\s*(\d+)")
_TIMEOUT_SECONDS = 20
_RETRY_STATUSES = (429, 500, 502, 503, 504)
_ATTEMPTS = 8
_LONGEST_PAUSE_SECONDS = 300
_REFUSAL_SECONDS = 60

T = TypeVar("T")

log = logging.getLogger(__name__)


def local(name: str, key: str, run_dir: Path | None = None) -> Path:
    """`name` as a path that can be looked for, whether or not it exists. A relative one is as the run found it."""
    try:
        (path := locations.find(name, run_dir)).exists()
    except OSError as error:
        raise InputError(f"{key}={name} cannot be read: {error.strerror}.") from None
    return path


def origin(name: str, run_dir: Path | None) -> tuple[str, str | None]:
    """How to name a run's model from anywhere: an absolute folder, or a hub name and the commit that the run took."""
    folder = locations.find(name, run_dir)
    if folder.is_absolute() or folder.is_dir():
        return str(folder.absolute()), None
    return name, _pinned([locations.pin(name, run_dir)]) if run_dir else None


def fetch(name: str, patterns: list[str], key: str, run_dir: Path | None = None, optional: bool = False) -> Path:
    """A folder with those of `name`'s files that match `patterns`. `key` is the config key that named it.

    One process asks the hub while the others wait. Files that were fetched once are used again without asking, so
    compute nodes need no network. All of a name's files come from one revision, which a run keeps in its folder.
    With `optional`, being out of reach is no error.
    """
    if (folder := local(name, key, run_dir)).is_dir():
        return folder
    from huggingface_hub import constants

    if folder.is_absolute() and not Path(name).is_absolute() and not folder.exists():
        raise InputError(f"{key}={name} was {folder} when the run started, and that is gone. Restore it.")
    if folder.exists() or not _NAME.fullmatch(name):
        raise InputError(
            f"{key}={name} is neither a local folder nor a hub name such as google-bert/bert-base-uncased."
        )
    notes = Path(constants.HF_ASSETS_CACHE, "gacc", _digest(constants.HF_HUB_CACHE, name))
    pins = [notes / "revision"]
    if run_dir is not None:
        pin = locations.pin(name, run_dir)
        # A run that has begun is only read, as by `gacc eval`.
        pins = [pin, *pins] if pin.exists() or not any(run_dir.glob("checkpoints/step-*")) else pins
    if pins[0].exists() and (fetched := _fetched_before(notes / _digest(_pinned(pins), sorted(patterns)))):
        return fetched
    waiting = f"Waiting while another process fetches {name}"
    with contextlib.ExitStack() as stack:
        for pin in pins:
            if pin is pins[-1] or not pin.exists():
                stack.enter_context(file_lock(pin.with_name(f"{pin.name}.lock"), lambda: log.info(waiting)))
        try:
            return _fetch_locked(name, patterns, notes, pins)
        except Exception as error:  # The classes depend on the version of the hub's HTTP client.
            if optional:
                return folder
            raise InputError(
                f"{key}={name} is not a local folder, and {why_not(error)}. Check the name. With no network, run "
                f"`gacc prepare` first on a machine that has one and shares HF_HOME, or copy the files to a local "
                f"folder and set {key}=FOLDER."
            ) from None


def _fetch_locked(name: str, patterns: list[str], notes: Path, pins: list[Path]) -> Path:
    revision = _pinned(pins)
    receipt = notes / _digest(revision, sorted(patterns))
    if (folder := _fetched_before(receipt)) is None:
        refusal = receipt.with_suffix(".refused")
        try:
            # The ranks that waited do not each try again.
            if (
                refusal.exists()
                and time.time() - refusal.stat().st_mtime < _REFUSAL_SECONDS
                and (folder := _cached(name, revision, patterns))
            ):
                return folder
            folder = _download(name, revision, patterns)
        except Exception:
            if (folder := _cached(name, revision, patterns)) is None:
                raise
            with contextlib.suppress(OSError):
                refusal.touch()
            return folder
        with contextlib.suppress(OSError):
            write_atomically(
                notes / _digest(folder.name, sorted(patterns)), json.dumps([str(folder), *_matching(folder, patterns)])
            )
    for pin in pins:
        if not pin.exists():
            with contextlib.suppress(OSError):
                write_atomically(pin, folder.name)
    return folder


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _pinned(pins: list[Path]) -> str | None:
    return next((pin.read_text().strip() for pin in pins if pin.exists()), None)


def _fetched_before(receipt: Path) -> Path | None:
    """The folder of an earlier fetch, if all the files that its receipt lists are still there.

    The hub's own cache cannot tell whether a snapshot has all of the files.
    """
    with contextlib.suppress(OSError, ValueError):
        folder, *files = json.loads(receipt.read_text())
        if all(Path(folder, file).exists() for file in files):
            return Path(folder)
    return None


def _cached(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
        return folder if _matching(folder, patterns) else None
    return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import model_info, snapshot_download

    def download() -> Path:
        model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)  # A download has no limit on its first wait.
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))

    return with_retries(download, name)


def with_retries(ask: Callable[[], T], name: str) -> T:
    """Calls `ask` again while the hub limits its rate or fails, after the wait that the hub names."""
    for attempt in range(1, _ATTEMPTS):
        try:
            return ask()
        except Exception as error:
            response = _response(error)
            if getattr(response, "status_code", None) not in _RETRY_STATUSES:
                raise
        seconds = _pause(response, attempt)
        log.warning("The hub answered HTTP %d for %s. Asking again in %d s.", response.status_code, name, seconds)
        time.sleep(seconds)
    return ask()


def _response(error: BaseException | None) -> Any:
    """The HTTP response behind an error, which the hub's clients may have wrapped in others."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _pause(response: Any, attempt: int) -> int:
    """The seconds to wait. `RateLimit: "api";r=0;t=55` says that no request is left for the next 55."""
    asked = [response.headers.get("Retry-After", "")]
    if response.status_code == 429:
        policies = [dict(_PARAMETER.findall(each)) for each in response.headers.get("RateLimit", "").split(",")]
        spent = [policy for policy in policies if policy.get("r") == "0"]
        asked += [policy.get("t", "") for policy in spent or policies]
    seconds = max((int(each) for each in asked if each.isdecimal()), default=2**attempt)
    return int(min(seconds, _LONGEST_PAUSE_SECONDS))


def why_not(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the hub does not have it, or wants a login (HTTP {status}; HF_TOKEN sets one)"
    return f"it could not be fetched from the hub ({type(error).__name__}: {first_line(error)})"


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
