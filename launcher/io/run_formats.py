"""Whether a file reads as the one that gacc writes under that name, in any release, even if a kill cut it short."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

_HEAD_BYTES = 1 << 16
_WHOLE_BYTES = 4 << 20
_SECTIONS = {"task", "train", "batch", "optimizer", "schedule", "sharding", "launch", "run", "checkpoint", "eval"}
_METRICS_ROWS = [b'{"kind": "%s", "attempt": ' % kind for kind in (b"train", b"eval", b"log")]
_TIME = b"0000-00-00 00:00:00,000 "
_LOG_LINES = [_TIME + level for level in (b"INFO ", b"WARNING ", b"ERROR ", b"CRITICAL ")]


def _head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _json(path: Path) -> Any:
    try:
        return json.loads(_head(path, _WHOLE_BYTES))
    except (ValueError, RecursionError):
        return None


def _opens_with(text: bytes, *starts: bytes) -> bool:
    """Whether `text` begins with one of `starts`, or breaks off inside one. A crash may leave zeros for lost bytes."""
    text = text.strip(b"\0")
    return any(text.startswith(start) or start.startswith(text) for start in starts)


def _has_a_line(text: bytes, starts: list[bytes]) -> bool:
    """Whether any line of `text` begins with one of `starts`, or the first breaks off inside one."""
    lines = text.splitlines() or [b""]
    if any(line.startswith(tuple(starts)) for line in lines):
        return True
    return _opens_with(lines[0] or text, *starts)


def is_empty(path: Path) -> bool:
    return not path.stat().st_size


def is_config(path: Path) -> bool:
    """A resolved config has every section, which a recipe has not."""
    try:
        tree = yaml.safe_load(_head(path, _WHOLE_BYTES))
    except (yaml.YAMLError, ValueError, RecursionError):
        return False
    return isinstance(tree, dict) and tree.keys() >= _SECTIONS


def is_sweep_config(path: Path) -> bool:
    text = _head(path, _WHOLE_BYTES)
    if not text:
        return True
    return text.startswith(b"hydra:\n") and b"\n  job:\n    name: gacc\n" in text


def is_batch_script(path: Path) -> bool:
    return b" -m gacc.launcher train " in _head(path, _WHOLE_BYTES)


def is_list_of_texts(path: Path) -> bool:
    found = _json(path)
    return isinstance(found, list) and all(isinstance(item, str) for item in found)


def is_modules(path: Path) -> bool:
    if not is_list_of_texts(path):
        return False
    folders = _json(path)
    is_laid_out_so = _head(path, _WHOLE_BYTES).decode(errors="replace") == json.dumps(folders, indent=2) + "\n"
    return is_laid_out_so and bool(folders) and all(folder.startswith("/") for folder in folders)


def is_labels(path: Path) -> bool:
    return is_list_of_texts(path) and _head(path, _WHOLE_BYTES) == json.dumps(_json(path)).encode()


def is_branch(path: Path) -> bool:
    found = _json(path)
    return isinstance(found, dict) and found.keys() == {"branch_from", "checkpoint", "step"}


def is_refit(path: Path) -> bool:
    found = _json(path)
    return isinstance(found, dict) and found.keys() >= {"changes", "before", "refused", "barred"}


def is_tokenizer_settings(path: Path) -> bool:
    found = _json(path)
    return isinstance(found, dict) and found.keys() >= {"pretrained", "path", "tokenizer", "vocab_size"}


def is_metrics(path: Path) -> bool:
    return _has_a_line(_head(path), _METRICS_ROWS)


def is_samples(path: Path) -> bool:
    with path.open("rb") as lines:
        return all(_is_sample(line) for line in lines)


def _is_sample(line: bytes) -> bool:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return _opens_with(line, b'{"step": ')
    return isinstance(row, dict) and list(row) == ["step", "prompt", "text"]


def is_log(path: Path) -> bool:
    return _has_a_line(re.sub(rb"\d", b"0", _head(path)), _LOG_LINES)


def is_trace(path: Path) -> bool:
    return is_empty(path) or b'"schemaVersion"' in _head(path, 100)


def is_lock(path: Path) -> bool:
    return _opens_with(_head(path, 100), b"process ")


def is_revision(path: Path) -> bool:
    return re.fullmatch(rb"[0-9a-f]{40}|", _head(path, 100)) is not None


def is_wandb_id(path: Path) -> bool:
    return re.fullmatch(rb"\S{0,128}", _head(path)) is not None


def is_manifest(path: Path) -> bool:
    head = _head(path, 100)
    return not head.strip(b"\0") or re.match(rb'\{\s*"format":\s*\d+,\s*"sha256":', head) is not None


def is_part(path: Path) -> bool:
    """Its tensors are named `KIND/NAME`. A rank that holds none writes an empty header."""
    head = _head(path, 200)
    return not head.strip(b"\0") or re.match(rb'.{4}\0{4}\{(\}|"[\w.]+/)', head, re.DOTALL) is not None


def is_streamed_weights(path: Path) -> bool:
    """gacc writes the header itself, with spaces that the `safetensors` library leaves out."""
    return _head(path, 100)[8:].startswith(b'{"__metadata__": {"format": "pt"}')
