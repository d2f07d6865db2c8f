"""Which files of a local folder are the model's. A user's own files may lie there too, under any name.

So no file counts by its ending alone. It counts if loaders know its name, if it is a licence or the model card, or if
one of the model's other files refers to it.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gacc.launcher.io.export_files import BASE_CARD, CARD

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "configuration.json",  # ModelScope's.
    "modules.json",  # This and the next two are those of `sentence-transformers`.
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_OLDER_SENTENCE_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""Older `sentence-transformers` models keep `max_seq_length` under these names, which it still reads."""
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_VOCABULARIES = """
    tokenizer.json special_tokens_map.json added_tokens.json vocab.txt vocab.json merges.txt tekken.json
    tokenizer.model tokenizer.model.v[0-9]* tiktoken.model spiece.model spm.model spm_char.model sentencepiece.model
    sentencepiece.bpe.model source.spm target.spm prophetnet.tokenizer bpe.codes dict.txt vocab.bpe entity_vocab.json
    target_vocab.json vocab-src.json vocab-tgt.json word_shape.json word_pronunciation.json normalizer.json emoji.json
    byte_maps.json
"""
"""The names that the tokenizers of `transformers`, Mistral and llama.cpp look for."""
_CARDS = (CARD, BASE_CARD)
_KNOWN_NAMES = (*_SETTINGS, *_OLDER_SENTENCE_SETTINGS, *_TEMPLATES, *_VOCABULARIES.split(), *_CARDS, ".gitattributes")

_LEGAL_WORD = re.compile(r"LICEN[CS]ES?|NOTICES?|COPYING|COPYRIGHT|USE_POLICY|TERMS_OF_USE|AUTHORS|CITATION|PATENTS")
_TEXT_SUFFIXES = (".md", ".txt", ".rst", ".pdf", ".cff")
_CARD_LINK = re.compile(r"""(?:\]\(|(?:src|href)=["']|license_link:[ \t]*["']?)(?:\./)?([^\s"')]+)""")
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg")
_VOCABULARY_FILE = re.compile(r"\w[\w.-]*\.(?:model|tiktoken|tokenizer|spm|bpe|codes|vocab|txt|json)")
_LAYER_FILES = ("config.json", "model.safetensors")
"""What `sentence-transformers` reads in the subfolder of a layer, such as `1_Pooling/`."""


def files_of_the_model(folder: Path) -> set[Path]:
    found: set[Path] = set()
    for pattern in _KNOWN_NAMES:
        found.update(folder.glob(pattern))
    found.update(path for path in folder.iterdir() if _is_legal_text(path))
    found.update(_linked_from_card(folder))
    found.update(_layer_files(folder))
    found.update(_code_and_its_files(folder))
    return {path for path in found if _is_file_in(folder, path)}


def _is_file_in(folder: Path, path: Path) -> bool:
    """Names that were read from files may be anything, and must not lead out of the folder."""
    try:
        return path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts and path.is_file()
    except OSError:  # It is too long for a name.
        return False


def _is_legal_text(path: Path) -> bool:
    """True for `License.txt`, `MODEL_LICENSE` and `LICENSE-2.0`, but not `drivers_license.pdf` or `AUTHORS.csv`."""
    is_other_format = path.suffix.islower() and path.suffix not in _TEXT_SUFFIXES
    if is_other_format or path.name.startswith("."):
        return False
    return bool(_LEGAL_WORD.search(path.name) or _LEGAL_WORD.fullmatch(path.stem.upper()))


def _linked_from_card(folder: Path) -> Iterator[Path]:
    """The pictures that the model cards show, and the licences that they link to, beside them."""
    cards = "\n".join(_text(folder / name) for name in _CARDS)
    for link in _CARD_LINK.findall(cards):
        path = folder / unquote(link)
        is_licence = path.suffix in ("", *_TEXT_SUFFIXES) and _LEGAL_WORD.search(path.name.upper())
        if path.parent == folder and (is_licence or path.suffix in _PICTURE_SUFFIXES):
            yield path


def _layer_files(folder: Path) -> Iterator[Path]:
    for subfolder in _values_under("path", _json(folder / "modules.json")):
        if Path(subfolder).parts:  # The transformer itself has the path "".
            yield from (folder / subfolder / name for name in _LAYER_FILES)


def _code_and_its_files(folder: Path) -> set[Path]:
    """The modules that the settings name, those that they import, and the files whose names they hold."""
    found: set[Path] = set()
    pending = list(_named_modules(folder))
    while pending:
        module = pending.pop()
        if module in found or not _is_file_in(folder, module):
            continue
        found.add(module)
        for node in _syntax_nodes(module):
            if isinstance(node, ast.ImportFrom) and node.level == 1:
                pending += _imported_modules(module.parent, node)
            elif isinstance(node, ast.Constant) and _is_vocabulary_name(node.value):
                found.add(folder / str(node.value))
    return found


def _named_modules(folder: Path) -> Iterator[Path]:
    """Settings name a class of the model's own code as `module.Class`."""
    classes = list(_values_under("type", _json(folder / "modules.json")))
    for name in _SETTINGS:
        settings = _json(folder / name)
        classes += _values_under("auto_map", settings)
        classes += _values_under("impl", settings)  # In `custom_pipelines`.
    for name in classes:
        module, _, _ = name.rpartition(".")
        yield folder / _file_of(module)


def _imported_modules(package: Path, statement: ast.ImportFrom) -> list[Path]:
    if statement.module is None:  # As in `from . import layers`.
        return [package / _file_of(alias.name) for alias in statement.names]
    return [package / _file_of(statement.module)]


def _file_of(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _is_vocabulary_name(value: object) -> bool:
    """Whether a constant in the model's code is a name like that in `{"vocab_file": "qwen.tiktoken"}`."""
    return isinstance(value, str) and _VOCABULARY_FILE.fullmatch(value) is not None


def _values_under(key: str, value: Any, is_under: bool = False) -> Iterator[str]:
    """Every string in nested JSON that has `key` somewhere above it."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _values_under(key, inner, is_under or name == key)
    elif isinstance(value, list):
        for inner in value:
            yield from _values_under(key, inner, is_under)
    elif isinstance(value, str) and is_under:
        yield value


# A file that is missing or damaged refers to nothing. Where gacc needs its content, the reader reports that.


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _syntax_nodes(path: Path) -> Iterable[ast.AST]:
    """The code is parsed, and never run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as for an invalid escape in a string.
            return ast.walk(ast.parse(path.read_bytes()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ()
