"""Which files of a model's folder are its tokenizer's, and reading and copying them."""

import json
import shutil
from pathlib import Path
from typing import Any

from gacc.recipes.data.formats import decoding

Config = dict[str, Any]

BACKEND = "tokenizer.json"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
TEMPLATES = (TEMPLATE, f"{NAMED_TEMPLATES}/*.jinja")
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "tekken.json", "*.tiktoken", "*.bpe", "*.codes", "*.vocab")
_SENTENCEPIECE = (
    "tokenizer.model",
    "tokenizer.model.v*",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "*.spm",
    "*.tokenizer",
)
_CODE = "tokenization_*.py"
PATTERNS = (BACKEND, CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, *TEMPLATES, *_VOCABULARIES, *_SENTENCEPIECE, _CODE)


def listed(folder: Path, patterns: tuple[str, ...] = PATTERNS) -> list[Path]:
    """The files in `folder` that match, in the order of `patterns`."""
    paths = []
    for pattern in patterns:
        paths += sorted(folder.glob(pattern))
    return [path for path in paths if path.is_file()]


def copy(folder: Path, target: Path) -> None:
    """Copies the files byte for byte, except that text in an encoding that only gacc reads becomes plain UTF-8."""
    for path in listed(folder):
        copied = target / path.relative_to(folder)
        copied.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".json", ".txt", ".jinja") and decoding.encoding_of(decoding.head(path)) != "utf-8":
            copied.write_text(read_text(path), encoding="utf-8")
        else:
            shutil.copyfile(path, copied)


def read_config(folder: Path) -> Config:
    """The tokenizer's settings as `transformers` reads them, null values included."""
    config = read_json(folder / CONFIG)
    if "added_tokens_decoder" not in config:  # With that key, the older file is ignored.
        config |= read_json(folder / SPECIAL_TOKENS)
    return config


def read_templates(folder: Path) -> dict[str, str]:
    """The chat templates that are files, by their paths in the folder."""
    return {path.relative_to(folder).as_posix(): read_text(path) for path in listed(folder, TEMPLATES)}


def templates_by_name(files: dict[str, str], setting: Any) -> dict[str, str]:
    """The chat templates in `files`, or failing those in the `chat_template` of the settings."""
    if files:
        return {_template_name(path): text for path, text in files.items()}
    if isinstance(setting, list):
        return {each["name"]: each["template"] for each in setting}
    if isinstance(setting, dict):
        return dict(setting)
    return {"default": setting} if setting else {}


def _template_name(path: str) -> str:
    return "default" if path == TEMPLATE else Path(path).stem


def template_path(name: str) -> str:
    return TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"


def read_json(path: Path) -> Config:
    """The JSON object in a file. Empty if there is no such file."""
    return dict(json.loads(read_text(path))) if path.is_file() else {}


def read_text(path: Path) -> str:
    return "".join(decoding.texts(path, lambda _: None))


def content(token: Any) -> str:
    """The text of a token that the settings name, with or without its flags."""
    return str(token["content"] if isinstance(token, dict) else token)
