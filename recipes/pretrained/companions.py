"""Which files of a model's folder go into an export, beside the new weights.

A local folder may hold anything, and an export is made to be shared. So only the kinds of file that are listed go.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from gacc.launcher.io import run_files
from gacc.launcher.io.export_files import DOCUMENTS

_SETTINGS = ("*.json", "*.yaml", "*.yml", "*.jinja", "*.txt", "*.py", "Modelfile")
_TOKENIZERS = ("*.model", "*.model.v*", "*.tiktoken", "*.tokenizer", "*.spm", "*.bpe", "*.codes", "*.vocab")
_IN_FOLDERS = ("additional_chat_templates/*.jinja", "[1-9]_*/config.json", "[1-9]_*/model.safetensors")
"""What loaders read in subfolders. The numbered ones are the layers that `sentence-transformers` adds."""
PATTERNS = (*DOCUMENTS, *_SETTINGS, *_TOKENIZERS, *_IN_FOLDERS)

_OF_THE_OLD_WEIGHTS = ("*.index.json", "adapter_config.json", "*quant*config.json", "recipe.yaml", "*checksums*")
_OF_A_TRAINER = (
    "trainer_*",
    "training_*",
    "*args.json",
    "*_results.json",
    "optimizer*",
    "scheduler*",
    "zero_to_fp32.py",
)
_SECRET = re.compile(
    r"(?<![a-z])(?:secrets?|credentials?|passwords?|token|(?:api)?keys?|auth|service.account|id_(?:rsa|ecdsa|ed25519))"
    r"(?![a-z])",
    re.IGNORECASE,
)
_LOGIN = re.compile(rb"\b(?:hf_[A-Za-z0-9]{34}|ghp_[A-Za-z0-9]{36}|AKIA[A-Z0-9]{16})\b|PRIVATE KEY-----")
"""What a token for the hub or GitHub, an AWS key and a private key look like."""
_SEARCHED_BYTES = 10**6
_MOST_BYTES = 100 * 10**6
"""A larger file is data or weights. Gemma's `tokenizer.json` has 33 MB."""


def files_in(folder: Path) -> list[Path]:
    """The files that go along. The hub's cache makes each a link."""
    found = [path for path in folder.iterdir() if _matches(path.name, PATTERNS)]
    found += [path for pattern in _IN_FOLDERS for path in folder.glob(pattern)]
    return sorted(path for path in found if path.is_file() and not _stays(folder, path))


def _stays(folder: Path, path: Path) -> bool:
    if path.name.startswith(".") and path.name not in DOCUMENTS:
        return True
    if _matches(path.name, (*_OF_THE_OLD_WEIGHTS, *_OF_A_TRAINER)) or run_files.is_ours(folder, path):
        return True
    if _SECRET.search(path.name) or _SECRET.search(path.resolve().name):
        return True
    if path.stat().st_size > _MOST_BYTES:
        return True
    with path.open("rb") as file:
        return _LOGIN.search(file.read(_SEARCHED_BYTES)) is not None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
