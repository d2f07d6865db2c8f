"""Which files of a model's folder go into an export, beside the new weights.

A local folder may hold anything, and an export is made to be shared. So only the kinds of file that are listed go.
"""

import os
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from gacc.launcher.io import run_files
from gacc.launcher.io.export_files import DOCUMENTS
from gacc.recipes.hub import private_files

_SETTINGS = ("*.json", "*.yaml", "*.yml", "*.jinja", "*.txt", "*.py", "Modelfile")
_TOKENIZERS = ("*.model", "*.model.v*", "*.tiktoken", "*.tokenizer", "*.spm", "*.bpe", "*.codes", "*.vocab")
_IN_FOLDERS = ("additional_chat_templates/*.jinja", "[1-9]_*/config.json", "[1-9]_*/model.safetensors")
"""What loaders read in subfolders. The numbered ones are the layers that `sentence-transformers` adds."""
PATTERNS = (*DOCUMENTS, *_SETTINGS, *_TOKENIZERS, *_IN_FOLDERS)

_WEIGHTS = ("model*.safetensors", "consolidated*", "pytorch_model*", "tf_model*", "flax_model*", "*.gguf", "*.onnx")
_OF_THE_OLD_WEIGHTS = ("*.index.json", "adapter_config.json", "*quant*config.json", "recipe.yaml", "*checksums*")
_OF_A_TRAINER = (
    "trainer_*",
    "training_*",
    "*args.json",
    "*_results.json",
    "optimizer*",
    "scheduler*",
    "zero_to_fp32.py",
    "slurm-*",
)
_LONG_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json")
"""These take seconds to search, and may spell anything."""
_MOST_BYTES = 100 * 10**6
"""A larger file is data or weights. Gemma's `tokenizer.json` has 33 MB."""


def files_in(folder: Path, data: Collection[Path] = ()) -> tuple[list[Path], dict[Path, str]]:
    """The files that go along, and those that a user might miss, each with why it stays.

    `data` has the real paths of the run's data. The hub's cache makes each file a link.
    """
    found = [path for path in folder.iterdir() if not _is_of_no_use(folder, path)]
    found += [path for pattern in _IN_FOLDERS for path in folder.glob(pattern)]
    reasons = {path: _why_it_stays(folder, path, data) for path in sorted(found) if path.is_file()}
    going = [path for path, reason in reasons.items() if reason is None]
    return going, {path: reason for path, reason in reasons.items() if reason is not None}


def _is_of_no_use(folder: Path, path: Path) -> bool:
    if path.name.startswith("."):
        return path.name not in DOCUMENTS
    if _matches(path.name, _OF_A_TRAINER) and not _matches(path.name, DOCUMENTS):
        return True
    return _matches(path.name, (*_WEIGHTS, *_OF_THE_OLD_WEIGHTS)) or run_files.is_ours(folder, path)


def _why_it_stays(folder: Path, path: Path, data: Collection[Path]) -> str | None:
    if path.resolve() in data:
        return "the run's data"
    if path.parent == folder and not _matches(path.name, PATTERNS):
        return "an unknown kind of file"
    if path.stat().st_size > _MOST_BYTES:
        return "too large"
    if not os.access(path, os.R_OK):
        return "unreadable"
    if path.name in _LONG_VOCABULARIES:
        return None
    if private_files.looks_secret(path):
        return "may hold a secret"
    if not _matches(path.name, DOCUMENTS) and private_files.looks_like_data(path):
        return "may be data"
    return None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
