"""Which files of the source's folder an export copies, beside the new weights.

An export is made to be shared. From the hub, where every file was published with the model, it takes the files that
match `PATTERNS`. From a local folder it takes only those that `model_files` shows to be the model's. In both cases it
leaves out what looks like a secret or like data.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from gacc.launcher.io import run_files
from gacc.launcher.io.export_files import DOCUMENTS
from gacc.recipes.hub import model_files, private_files

_SETTINGS = ("*.json", "*.yaml", "*.yml", "*.jinja", "*.txt", "*.py", "Modelfile")
_TOKENIZERS = ("*.model", "*.model.v*", "*.tiktoken", "*.tokenizer", "*.spm", "*.bpe", "*.codes", "*.vocab")
_IN_FOLDERS = ("additional_chat_templates/*.jinja", "[1-9]_*/config.json", "[1-9]_*/model.safetensors")
"""What loaders read in subfolders. The numbered ones are the layers that `sentence-transformers` adds."""
PATTERNS = (*DOCUMENTS, *_SETTINGS, *_TOKENIZERS, *_IN_FOLDERS)
"""The files to fetch from the hub."""

_WEIGHTS = ("model*.safetensors", "consolidated*", "pytorch_model*", "tf_model*", "flax_model*", "*.gguf", "*.onnx")
_ABOUT_THE_WEIGHTS = ("*.index.json", "adapter_config.json", "*quant*config.json", "recipe.yaml", "*checksums*")
_TRAINER_RECORDS = (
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
"""These are not searched for secrets: that takes seconds, and their tokens may look like anything."""
_MAX_BYTES = 100 * 10**6
"""A larger file is data or weights. Gemma's `tokenizer.json` has 33 MB."""
_MAX_NAMED = 20
"""The most files that a message names."""
NOT_THE_MODELS = "no part of the model"


def files_in(folder: Path, data: Collection[Path] = (), from_hub: bool = False) -> tuple[list[Path], dict[Path, str]]:
    """The files to copy, and those left out that a user might miss, each with the reason.

    `data` has the real paths of the run's data.
    """
    candidates = {path for path in folder.iterdir() if path.is_file() and not _is_of_no_use(folder, path)}
    for pattern in _IN_FOLDERS:
        candidates.update(path for path in folder.glob(pattern) if path.is_file())
    if from_hub:
        wanted = {path for path in candidates if path.parent != folder or _matches(path.name, PATTERNS)}
    else:
        wanted = model_files.files_of_the_model(folder)
        candidates.update(path for path in wanted if path.parent != folder)

    copied = []
    left_out = {}
    for path in sorted(candidates):
        reason = _reason_to_leave_out(path, data, path in wanted)
        if reason is None:
            copied.append(path)
        else:
            left_out[path] = reason
    if not from_hub:
        left_out |= dict.fromkeys(_unused_subfolders(folder, candidates), NOT_THE_MODELS)
    return copied, left_out


def left_out_message(source: str, reasons: Mapping[str, str]) -> str:
    """`reasons` maps the name of each file that is left out to the reason."""
    named = [f"{name} ({reason})" for name, reason in reasons.items()]
    listed = ", ".join(named[:_MAX_NAMED])
    if len(named) > _MAX_NAMED:
        listed += f" and {len(named) - _MAX_NAMED} more"
    return f"An export leaves out these files of {source}: {listed}. Copy in any that you want to share."


def _is_of_no_use(folder: Path, path: Path) -> bool:
    """Whether nobody would miss a file: old weights, a trainer's records, a run's own files and hidden ones."""
    if path.name.startswith("."):
        return path.name not in DOCUMENTS
    if _matches(path.name, _TRAINER_RECORDS) and not _matches(path.name, DOCUMENTS):
        return True
    return _matches(path.name, (*_WEIGHTS, *_ABOUT_THE_WEIGHTS)) or run_files.is_ours(folder, path)


def _unused_subfolders(folder: Path, files: Collection[Path]) -> list[Path]:
    """The visible subfolders that hold none of `files`."""
    subfolders = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    return [path for path in subfolders if not any(file.is_relative_to(path) for file in files)]


def _reason_to_leave_out(path: Path, data: Collection[Path], is_wanted: bool) -> str | None:
    if path.resolve() in data:
        return "the run's data"
    if not is_wanted:
        return NOT_THE_MODELS
    if path.stat().st_size > _MAX_BYTES:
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
