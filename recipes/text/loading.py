"""A tokenizer from a hub name, a folder or a `tokenizer.json`."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, processors

from gacc.launcher.errors import InputError
from gacc.recipes import hub
from gacc.recipes.text import backends
from gacc.recipes.text.formats import decoding
from gacc.recipes.text.tokenizer import Tokenizer

_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_FILES = [*_CONFIGS, "tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja"]


def load(name: str, key: str) -> Tokenizer:
    path = hub.local(name, key)
    if not path.is_file():
        folder = hub.fetch(name, _FILES, key)
        in_run = folder / "tokenizer/tokenizer.json"
        path = in_run if in_run.is_file() else folder / "tokenizer.json"
    try:
        config = _config(path.parent) if path.name == "tokenizer.json" else {}
        backend = tokenizers.Tokenizer.from_str(_text(path)) if path.is_file() else _older(path.parent, config)
        if backend is not None:
            return Tokenizer(backend, config)
    except InputError:
        raise
    except Exception as error:  # The library raises no narrower class.
        raise InputError(
            f"{key}={name}: cannot read the tokenizer ({hub.first_line(error)}). Give a folder that "
            "`save_pretrained` wrote, or a tokenizer.json."
        ) from None
    raise InputError(
        f"{key}={name} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt. Set data.tokenizer to a "
        "folder that has; `AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)` writes one."
    )


def _text(path: Path) -> str:
    return "".join(decoding.texts(path, lambda _: None))


def _config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in _CONFIGS:
        if (folder / name).is_file():
            config |= {key: value for key, value in json.loads(_text(folder / name)).items() if value is not None}
    if (template := folder / "chat_template.jinja").is_file():
        config["chat_template"] = _text(template)
    return config


def _older(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer | None:
    """The files that BERT and GPT-2 were first published with."""
    if (folder / "vocab.txt").is_file():
        tokens = _text(folder / "vocab.txt").removesuffix("\n").split("\n")
        vocabulary = {token: id for id, token in enumerate(tokens)}
        return backends.with_bert_special(backends.wordpiece(vocabulary, config.get("do_lower_case", True)))
    if not ((folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()):
        return None
    backend = backends.byte_level(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    usual = (backends.END_OF_TEXT, "<s>", "</s>", "<pad>", "<unk>", "<mask>")
    backend.add_special_tokens([token for token in usual if backend.token_to_id(token) is not None])
    end, start = backend.token_to_id("</s>"), backend.token_to_id("<s>")
    if end is not None and start is not None:
        backend.post_processor = processors.RobertaProcessing(("</s>", end), ("<s>", start), add_prefix_space=False)
    return backend
