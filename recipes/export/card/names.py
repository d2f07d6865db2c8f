"""What a run's models and data are called in public: a name on the hub, or the last part of a path."""

import re
from pathlib import Path, PurePosixPath

from gacc.recipes.data.sources.hub_dataset import PREFIX, parse
from gacc.recipes.hub import locations

_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}/?$", re.ASCII)
_URL_OF_A_FILE = re.compile(r"[\w+]+://[^?#]*/(?P<file>[\w.*-]+\.\w+)(?:[?#][^@]*)?")
_FILE_NAME = re.compile(r"[^@:;\\]+")
"""Without the marks of a login, a connection string or a Windows path."""


def base_name(path: str) -> str | None:
    """The last part of a path or a URL. None if that is not plainly the name of a file or a folder."""
    if "://" in path:
        url = _URL_OF_A_FILE.fullmatch(path)
        return url["file"] if url else None
    name = PurePosixPath(path).name
    return name if _FILE_NAME.fullmatch(name) else None


def hub_model(name: str, run: Path | None) -> str | None:
    """The repository of a model or a tokenizer. A relative path looks the same, so it must have been fetched."""
    if snapshot := _SNAPSHOT.search(name):
        return "/".join(snapshot.groups())
    repository = name.partition("@")[0]
    if not _HUB_NAME.fullmatch(repository):
        return None
    if run is not None and locations.pin(name, run).exists():
        return repository
    return repository if _was_fetched(repository, "models", run) else None


def hub_dataset(path: str, run: Path | None) -> str | None:
    """The repository that a value of `data.path` names, if any."""
    name, _, _ = parse(path)
    is_from_hub = path.startswith(PREFIX) and _HUB_NAME.fullmatch(name) and _was_fetched(name, "datasets", run)
    return name if is_from_hub else None


def _was_fetched(name: str, kind: str, run: Path | None) -> bool:
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, "--".join([kind, *name.split("/")]))
    return cached.is_dir() and not locations.find(name, run).exists()


def of_model(name: str, run: Path | None) -> str | None:
    repository = hub_model(name, run)
    if repository is None:
        return base_name(name)
    return name if name.startswith(repository) else repository  # The first keeps a revision.


def of_data(path: str, run: Path | None) -> str | None:
    if hub_dataset(path, run):
        return path
    if not path.startswith(PREFIX) or "://" in path:
        return base_name(path)
    folder, _, _ = parse(path)
    name = base_name(folder)
    return None if name is None else PREFIX + name + path.removeprefix(PREFIX + folder)
