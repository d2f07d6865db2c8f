"""Guessing from its name and content whether a file holds a secret or training data."""

import json
import re
from pathlib import Path

_SECRET_NAME = re.compile(
    r"(?<![a-z])(?:secrets?|credentials?|passwords?|token|(?:api)?keys?|auth|service.account|id_(?:rsa|ecdsa|ed25519))"
    r"(?![a-z])",
    re.IGNORECASE,
)
_PREFIXES = rb"hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[abp]-|AIza"
"""Those of the tokens of Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Slack and Google."""
_LOGINS = (
    # A placeholder such as `hf_xxx` and a name such as `hf_hub_download` have no capitals among their small letters.
    re.compile(rb"\b(?:" + _PREFIXES + rb")(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]*[A-Za-z0-9]{16}"),
    re.compile(rb"\bAKIA[A-Z0-9]{16}\b|PRIVATE KEY-----"),
    re.compile(rb"://[\w.-]+:[^\s/@${<]{6,}@"),
    re.compile(rb"""(?i:key|token|secret)["']?[ \t]*[:=][ \t]*["']?(?=[a-zA-Z]*\d)[A-Za-z0-9/+]{32}"""),
    re.compile(rb"""(?i:password|passwd)["']?[ \t]*[:=][ \t]*["'][^\s"'${<]{6,}["']"""),
)
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:train|test|val|valid|validation|dev|eval|data|dataset|corpus)(?![a-z])", re.IGNORECASE
)
_VOCABULARY_NAME = re.compile(r"vocab|merges|dict|tokens|labels", re.IGNORECASE)
_MAX_TEXT_BYTES = 10_000
"""A longer `.txt` file that is no vocabulary is taken for a text to train on."""


def is_named_like_a_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def looks_secret(path: Path) -> bool:
    """Whether a file, or the file that it links to, is named like a secret or holds something like a login."""
    if is_named_like_a_secret(path.name) or is_named_like_a_secret(path.resolve().name):
        return True
    content = path.read_bytes()
    return any(login.search(content) for login in _LOGINS)


def looks_like_data(path: Path) -> bool:
    """Whether a file is named like a split, is a long text, or is JSON that holds rows and not settings."""
    if path.suffix not in (".txt", ".json") or _VOCABULARY_NAME.search(path.name):
        return False
    if _SPLIT_NAME.search(path.name) and "config" not in path.name:
        return True
    if path.suffix == ".txt":
        return path.stat().st_size > _MAX_TEXT_BYTES
    return path.name != "modules.json" and _holds_rows(path)  # `sentence-transformers` lists its layers there.


def _holds_rows(path: Path) -> bool:
    try:
        value = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        return error.msg == "Extra data"  # JSON Lines
    except (ValueError, RecursionError):
        return False
    return isinstance(value, list) and any(isinstance(row, dict | list) for row in value)
