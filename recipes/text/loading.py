"""What a tokenizer's files mean: the ids that `AutoTokenizer` gives on the same folder.

gacc reads the generic, BERT and GPT-2 classes itself, since its own models need no `transformers`. Any other class
may rebuild its tokenizer in code, so `transformers` is asked.
"""

import json
import logging
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.recipes.pretrained import hub
from gacc.recipes.text import backends
from gacc.recipes.text.formats import decoding
from gacc.recipes.text.tokenizer import NAMED_TEMPLATES, TEMPLATE, Tokenizer

log = logging.getLogger(__name__)

Config = dict[str, Any]

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
_FILES = [*_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_FILES += [TEMPLATE, f"{NAMED_TEMPLATES}/*.jinja"]
_FAMILIES = {"PreTrainedTokenizer": "generic", "TokenizersBackend": "generic"}
_FAMILIES |= {"BertTokenizer": "bert", "GPT2Tokenizer": "gpt2"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_DEFAULT_ROLES = {
    "bert": {f"{token.strip('[]').lower()}_token": token for token in backends.BERT_SPECIAL},
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), backends.END_OF_TEXT),
}


def load(name: str, key: str, run_dir: Path | None = None) -> Tokenizer:
    """Loads a tokenizer from a hub name, a folder, a run folder or a file of the `tokenizers` library."""
    path = hub.local(name, key)
    if not path.is_file():
        path = hub.fetch(name, _FILES, key, run_dir) / "tokenizer.json"
        hub.fetch(name, ["config.json"], key, run_dir, optional=True)  # The model's type may choose the class.
        if (path.parent / "tokenizer/tokenizer.json").is_file():
            return load_saved(path.parent / "tokenizer", key)
    folder = path.parent
    if not any((folder / file).is_file() for file in (path.name, *_VOCABULARIES)):
        raise InputError(
            f"{key}={name} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt. Set data.tokenizer to a "
            "folder that has; `AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)` writes one."
        )
    try:
        return _from_folder(folder) if path.name == "tokenizer.json" else Tokenizer(_backend(path))
    except InputError:
        raise
    except Exception as error:  # The libraries raise no narrower class.
        raise _unreadable(f"{key}={name}", error) from None


def load_saved(folder: Path, key: str) -> Tokenizer:
    """Loads a tokenizer that `Tokenizer.save` wrote, exactly as it was."""
    try:
        return Tokenizer(_backend(folder / "tokenizer.json"), _config(folder), _templates(folder))
    except Exception as error:  # The library raises no narrower class.
        raise _unreadable(f"{key}: {folder}", error) from None


def from_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def is_read_by_gacc(folder: Path) -> bool:
    return _family(folder, _config(folder)) is not None


def _unreadable(what: str, error: Exception) -> InputError:
    return InputError(
        f"{what}: cannot read the tokenizer ({first_line(error)}). Give a folder that `save_pretrained` wrote "
        "with a tokenizer.json, or that file."
    )


def _from_folder(folder: Path) -> Tokenizer:
    config, templates = _config(folder), _templates(folder)
    if (family := _family(folder, config)) is None:
        try:
            return _through_transformers(folder, config, templates)
        except Exception as error:
            # RoBERTa's first files can be read here too, unless a class that fails on them is named.
            is_plain = _is_roberta(folder) and (isinstance(error, ImportError) or "tokenizer_class" not in config)
            if not (folder / "tokenizer.json").is_file() and not is_plain:
                raise
            log.warning(
                "The tokenizer in %s is taken as its files have it, which its class in transformers may not: %s.",
                folder,
                first_line(error),
            )
    config = _DEFAULT_ROLES.get(family or "", {}) | config
    has_file = (folder / "tokenizer.json").is_file()
    backend = _backend(folder / "tokenizer.json") if has_file else _from_vocabulary(folder, config)
    if family == "bert":
        backend.normalizer = normalizers.BertNormalizer(
            lowercase=config.get("do_lower_case", True),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
        )
    elif family == "gpt2":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.get("add_prefix_space", False))
    _add_tokens(backend, folder, config)
    if family == "bert":
        backends.frame_as_bert(backend, _content(config["cls_token"]), _content(config["sep_token"]))
    elif family == "gpt2" and not has_file:
        first, last = (
            [_content(config[f"{end}_token"])] * bool(config.get(f"add_{end}_token")) for end in ("bos", "eos")
        )
        ids = [(token, backend.token_to_id(token)) for token in dict.fromkeys(first + last)]
        single = [*first, "$A", *last]
        pair = single + [f"{piece}:1" for piece in (*first, "$B", *last)]
        backend.post_processor = processors.TemplateProcessing(single, pair, ids)
    return Tokenizer(backend, config, templates)


def _through_transformers(folder: Path, config: Config, templates: dict[str, str]) -> Tokenizer:
    if find_spec("transformers") is None:
        raise ImportError("its class needs transformers, which is not installed")
    theirs = from_transformers(folder)
    if not hasattr(theirs, "backend_tokenizer"):
        raise TypeError(f"{type(theirs).__name__} is written in Python, and gacc needs one of the tokenizers library")
    roles = {role: str(token) for role in _ROLES if (token := getattr(theirs, role)) is not None}
    backend = tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    return Tokenizer(backend, {"tokenizer_class": type(theirs).__name__} | config | roles, templates)


def _family(folder: Path, config: Config) -> str | None:
    """The tokenizer's family: `generic`, `bert` or `gpt2`. None for a class that only `transformers` knows."""
    kind = _json(folder / "config.json").get("model_type")
    if kind not in (None, "bert", "gpt2"):
        return None
    if named := config.get("tokenizer_class"):
        return _FAMILIES.get(named.removesuffix("Fast"))
    if kind or (folder / "tokenizer.json").is_file():
        return kind or "generic"
    return "bert" if (folder / "vocab.txt").is_file() else None if _is_roberta(folder) else "gpt2"


def _is_roberta(folder: Path) -> bool:
    return {"<s>", "</s>"} <= _json(folder / "vocab.json").keys()


def _from_vocabulary(folder: Path, config: Config) -> tokenizers.Tokenizer:
    """Builds a tokenizer from the files that BERT, GPT-2 and RoBERTa were first published with."""
    if (folder / "vocab.txt").is_file():
        tokens = _text(folder / "vocab.txt").removesuffix("\n").split("\n")
        vocabulary = {token: id for id, token in enumerate(tokens)}
        return backends.wordpiece(vocabulary, _content(config.get("unk_token", "[UNK]")))
    backend = backends.byte_level(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    if _is_roberta(folder):
        usual = ("<s>", "</s>", "<pad>", "<unk>", "<mask>")
        backend.add_special_tokens([token for token in usual if backend.token_to_id(token) is not None])
        end, start = ((token, backend.get_vocab()[token]) for token in ("</s>", "<s>"))
        backend.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    return backend


def _add_tokens(backend: tokenizers.Tokenizer, folder: Path, config: Config) -> None:
    """Adds the tokens that the settings list, which `tokenizer.json` need not hold."""
    special = {_content(token): token for token in _special_tokens(config)}
    if "added_tokens_decoder" in config:
        listed = {int(id): token for id, token in config["added_tokens_decoder"].items()}
    else:
        listed = {
            id: {"content": text, "special": text in special, "normalized": text not in special}
            for text, id in _json(folder / "added_tokens.json").items()
            if id not in backend.get_added_tokens_decoder()
        }
    for id, token in sorted(listed.items()):
        if backend.get_added_tokens_decoder().get(id) != (added := _added(token)):
            backend.add_tokens([added])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([_added(token) for text, token in special.items() if text not in known])


def _special_tokens(config: Config) -> Iterator[Any]:
    yield from (config[role] for role in _ROLES if config.get(role))
    yield from (token for key, token in config.items() if key.endswith("_token") and isinstance(token, str) and token)
    more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
    yield from more.values() if isinstance(more, dict) else more


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _added(token: Any) -> AddedToken:
    flags = {flag: token[flag] for flag in _FLAGS if flag in token} if isinstance(token, dict) else {"special": True}
    return AddedToken(_content(token), **flags)


def _config(folder: Path) -> Config:
    config = _json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # With that key, the older file is ignored.
        config |= _json(folder / "special_tokens_map.json")
    return {key: value for key, value in config.items() if value is not None}


def _templates(folder: Path) -> dict[str, str]:
    """The chat templates, by their paths in the folder."""
    files = [*folder.glob(TEMPLATE), *folder.glob(f"{NAMED_TEMPLATES}/*.jinja")]
    return {file.relative_to(folder).as_posix(): _text(file) for file in files}


def _backend(path: Path) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(_text(path))


def _json(path: Path) -> Config:
    return dict(json.loads(_text(path))) if path.is_file() else {}


def _text(path: Path) -> str:
    return "".join(decoding.texts(path, lambda _: None))
