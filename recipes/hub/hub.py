"""Model and tokenizer files, from a local folder or the Hugging Face hub.

Two kinds of small file make a fetch repeatable without a network. A *pin* holds the commit that a name resolved to.
A *receipt* lists the files that one fetch gave, since the hub's own cache cannot tell whether a snapshot is complete.
A name may end in `@REVISION`. It is then a name of its own, with its own pins and receipts.
"""

import contextlib
import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import file_lock, write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.hub import download_bar, locations

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?", re.ASCII)
_PARAMETER = re.compile(r";\s*(\w+)\s*=\s*(\d+)")
_TIMEOUT_SECONDS = 20
_RETRY_STATUSES = (429, 500, 502, 503, 504)
_ATTEMPTS = 8
_LONGEST_PAUSE_SECONDS = 300
_REFUSAL_SECONDS = 60
"""After a failed download, other processes use the cached files for this long without asking the hub."""

T = TypeVar("T")

log = logging.getLogger(__name__)


def local(name: str, key: str, run_dir: Path | None = None) -> Path:
    """`name` as a path, which need not exist. A relative path leads where it did when the run started."""
    try:
        path = locations.find(name, run_dir)
        path.exists()  # This raises for a path that cannot be looked up, such as one that is too long.
    except OSError as error:
        raise InputError(f"{key}={name} cannot be read: {error.strerror}.") from None
    return path


def at_revision(name: str, revision: str, run_dir: Path | None) -> str:
    """The name under which `fetch` gives the files of a branch, tag or commit of `model.pretrained`."""
    named = f"{name}@{revision}"
    was_fetched = run_dir is not None and locations.pin(named, run_dir).exists()
    if not was_fetched and local(name, "model.pretrained", run_dir).is_dir():
        raise InputError(
            f"model.revision={revision} is for a model on the hub, and model.pretrained={name} is a local folder. "
            "Set model.revision=null."
        )
    return named


def _split(name: str) -> tuple[str, str | None]:
    """A hub name's repository, and the revision that it asks for."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def origin(name: str, run_dir: Path | None) -> tuple[str, str | None]:
    """How to name a run's model from anywhere: an absolute folder, or a hub name and the commit that the run took."""
    folder = locations.find(name, run_dir)
    if folder.is_absolute() or folder.is_dir():
        return str(folder.absolute()), None
    repository, revision = _split(name)
    commit = None if run_dir is None else _pinned_revision([locations.pin(name, run_dir)])
    return repository, commit or revision


def fetch(name: str, patterns: list[str], key: str, run_dir: Path | None = None, optional: bool = False) -> Path:
    """A folder with those of `name`'s files that match `patterns`. `key` is the config key that named it.

    One process asks the hub while the others wait. Files that were fetched once are used again without asking, so
    compute nodes need no network. All of a name's files come from one revision, which a run keeps in its folder.
    With `optional`, a failed download is no error, and the folder that is returned does not exist.
    """
    path = local(name, key, run_dir)
    if path.is_dir():
        return path
    _require_hub_name(name, path, key)

    records = _records_folder(name)
    pins = _pins(name, records, run_dir)
    if pins[0].exists():
        fetched = _fetched_before(_receipt(records, _pinned_revision(pins), patterns))
        if fetched is not None:
            return fetched

    with _locked(pins, name):
        try:
            return _fetch_locked(name, patterns, records, pins)
        except Exception as error:  # The classes depend on the version of the hub's HTTP client.
            if optional:
                return path
            raise InputError(
                f"{key}={name} is not a local folder, and {why_not(error)}. Check the name. With no network, run "
                f"`gacc prepare` first on a machine that has one and shares HF_HOME, or copy the files to a local "
                f"folder and set {key}=FOLDER."
            ) from None


def is_name(name: str) -> bool:
    """Whether `name` has the form of one on the hub, and no local file has it."""
    return _NAME.fullmatch(name) is not None and not Path(name).exists()


def _require_hub_name(name: str, path: Path, key: str) -> None:
    was_a_folder = path.is_absolute() and not Path(name).is_absolute()
    if was_a_folder and not path.exists():
        raise InputError(f"{key}={name} was {path} when the run started, and that is gone. Restore it.")
    if path.exists() or not _NAME.fullmatch(name):
        raise InputError(
            f"{key}={name} is neither a local folder nor a hub name such as google-bert/bert-base-uncased."
        )


def _records_folder(name: str) -> Path:
    """The folder with a name's pin and receipts, which every run that uses this hub cache shares."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "gacc", _digest(constants.HF_HUB_CACHE, name))


def _pins(name: str, records: Path, run_dir: Path | None) -> list[Path]:
    """The pins to read, in order, and to write where they are missing: the run's own, then the shared one."""
    shared = records / "revision"
    if run_dir is None:
        return [shared]
    own = locations.pin(name, run_dir)
    has_checkpoints = any(run_dir.glob("checkpoints/step-*"))
    if has_checkpoints and not own.exists():  # `gacc eval` and `gacc export` must not add files to a run.
        return [shared]
    return [own, shared]


@contextlib.contextmanager
def _locked(pins: list[Path], name: str) -> Iterator[None]:
    """Locks the shared pin, and the run's own if it is yet to be written."""

    def note_waiting() -> None:
        log.info("Waiting while another process fetches %s", name)

    with contextlib.ExitStack() as stack:
        for pin in pins:
            if pin is pins[-1] or not pin.exists():
                stack.enter_context(file_lock(pin.with_name(f"{pin.name}.lock"), note_waiting))
        yield


def _fetch_locked(name: str, patterns: list[str], records: Path, pins: list[Path]) -> Path:
    repository, asked = _split(name)
    revision = _pinned_revision(pins) or asked
    receipt = _receipt(records, revision, patterns)
    folder = _fetched_before(receipt)
    if folder is None:
        refusal = receipt.with_suffix(".refused")
        try:
            if _is_recent(refusal):  # The ranks that waited for the lock do not each try again.
                cached = _cached(repository, revision, patterns)
                if cached is not None:
                    return cached
            folder = _download(repository, revision, patterns)
        except Exception:
            cached = _cached(repository, revision, patterns)
            if cached is None:
                raise
            with contextlib.suppress(OSError):
                refusal.touch()
            return cached
        _write_receipt(records, folder, patterns)

    for pin in pins:
        if not pin.exists():
            with contextlib.suppress(OSError):
                write_atomically(pin, folder.name)  # A snapshot's folder is named after its commit.
    return folder


def _is_recent(refusal: Path) -> bool:
    return refusal.exists() and time.time() - refusal.stat().st_mtime < _REFUSAL_SECONDS


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _pinned_revision(pins: list[Path]) -> str | None:
    for pin in pins:
        if pin.exists():
            return pin.read_text().strip()
    return None


def _receipt(records: Path, revision: str | None, patterns: list[str]) -> Path:
    return records / _digest(revision, sorted(patterns))


def _write_receipt(records: Path, folder: Path, patterns: list[str]) -> None:
    with contextlib.suppress(OSError):  # A read-only cache only costs a request the next time.
        content = json.dumps([str(folder), *_matching(folder, patterns)])
        write_atomically(_receipt(records, folder.name, patterns), content)


def _fetched_before(receipt: Path) -> Path | None:
    """The folder of an earlier fetch, if all the files that its receipt lists are still there."""
    with contextlib.suppress(OSError, ValueError):
        folder, *files = json.loads(receipt.read_text())
        if all(Path(folder, file).exists() for file in files):
            return Path(folder)
    return None


def _cached(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    """The snapshot in the hub's own cache, if it has any of the files."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
        if _matching(folder, patterns):
            return folder
    return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import model_info, snapshot_download

    def download(bar: Any) -> Path:
        model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)  # A download has no limit on its first wait.
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bar))

    with download_bar.shown(name) as bar:
        return with_retries(lambda: download(bar), name)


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
    """The seconds to wait: the longest wait that the headers name, or else one that doubles with each attempt."""
    waits = [response.headers.get("Retry-After", "")]
    if response.status_code == 429:
        waits += _rate_limit_waits(response.headers.get("RateLimit", ""))
    seconds = max((int(wait) for wait in waits if wait.isdecimal()), default=2**attempt)
    return int(min(seconds, _LONGEST_PAUSE_SECONDS))


def _rate_limit_waits(header: str) -> list[str]:
    """`RateLimit: "api";r=0;t=55` says that no request is left for the next 55 seconds. It may list several limits."""
    limits = [dict(_PARAMETER.findall(limit)) for limit in header.split(",")]
    exhausted = [limit for limit in limits if limit.get("r") == "0"]
    if exhausted:
        limits = exhausted
    return [limit.get("t", "") for limit in limits]


def why_not(error: Exception) -> str:
    """Why a request to the hub failed, as part of a sentence."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if response is not None and response.headers.get("X-Error-Code") == "RevisionNotFound":
        return "the hub has no such branch, tag or commit of it (see model.revision)"
    if status in (401, 403, 404):
        return f"the hub does not have it, or wants a login (HTTP {status}; HF_TOKEN sets one)"
    return f"it could not be fetched from the hub ({type(error).__name__}: {first_line(error)})"


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
