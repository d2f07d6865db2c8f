"""An export's files as they are uploaded: without the paths of this machine, which a local loader may need."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from gacc.launcher.io.export_files import BASE_CARD, CARD

log = logging.getLogger(__name__)

Files = Mapping[str, Path | bytes]
"""Each file's name in the repository, with its place or its content."""

_BASE_KEY = "base_model_name_or_path"
_PATH_KEY = re.compile(r".*(?:name_or_path|_file|_path|_dir)")
_LOCAL = re.compile(r"[/~]|\.\.?/|[A-Za-z]:\\|[^:]*/.*/")
"""The start of a path that is neither a hub name nor a file of the export."""
_PATH_IN_TEXT = re.compile(rb"""(?:^|[\s"'`=:,(\[])~?/[\w.-]+/[\w.-]""")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")


def files(exported: Mapping[str, Path], spared: Mapping[str, bytes]) -> Files:
    """`spared` has the export's documents in whose place the folder holds a user's file."""
    found: dict[str, Path | bytes] = {}
    for name, path in exported.items():
        if name == BASE_CARD and _PATH_IN_TEXT.search(spared[name] if name in spared else path.read_bytes()):
            log.warning("%s is not uploaded, because it holds what looks like a local path.", path)
        elif name in spared:
            found[name] = _document(path, spared[name])
        elif path.suffix == ".json" and name not in _VOCABULARIES:
            found[name] = _settings(path)
        else:
            found[name] = path
    return found


def _document(path: Path, exported: bytes) -> Path | bytes:
    """A user's README is uploaded only if it is a model card. Any other may be about the folder, and private."""
    own = path.read_bytes() if path.is_file() else None
    if own == exported or (own and path.name == CARD and own.decode("utf-8-sig", "replace").startswith("---")):
        return path
    reason = "has no YAML front matter, so it is no model card" if path.name == CARD else "is your own"
    log.warning("%s %s. The export's %s is uploaded in its place.", path, reason, path.name)
    return exported


def _settings(path: Path) -> Path | bytes:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:  # A task's own export may have any file.
        return path
    public = _without_paths(settings)
    if json.dumps(public) == json.dumps(settings):
        return path
    if isinstance(public, dict) and public.get(_BASE_KEY) != settings.get(_BASE_KEY):
        log.warning(
            "The adapter's base is a local folder, which the uploaded %s calls %s. Others must load that model "
            "themselves, and pass it to PeftModel.from_pretrained.",
            path.name,
            public[_BASE_KEY],
        )
    return (json.dumps(public, indent=2) + "\n").encode()


def _without_paths(value: Any) -> Any:
    """Loaders set keys such as `_name_or_path` and `tokenizer_file` anew, and need only a name for the base."""
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    public = {}
    for key, inner in value.items():
        is_local = isinstance(inner, str) and _PATH_KEY.fullmatch(key) and _LOCAL.match(inner)
        if not is_local:
            public[key] = _without_paths(inner)
        elif key == _BASE_KEY:
            public[key] = PurePosixPath(inner).name
    return public
