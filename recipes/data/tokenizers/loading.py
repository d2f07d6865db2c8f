"""What a tokenizer's files mean: `tokenizer.json` decides how text is split, unless the settings set an option.

A class of `transformers` may rebuild a tokenizer in code, and lose steps that the model was trained with. So it is
asked only for its default special tokens, and for a tokenizer that has no `tokenizer.json`. gacc reads the generic,
BERT and GPT-2 classes itself, since its own models need no `transformers`.
"""

import contextlib
import logging
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, processors

from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.recipes.data.tokenizers import backends, tokenizer_files, tokenizer_options
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.data.tokenizers.tokenizer_files import Config, content, read_json, read_templates, read_text
from gacc.recipes.hub import hub

log = logging.getLogger(__name__)

KEPT_SOURCE = "source"
"""The folder in a run's `tokenizer/` with the files that the tokenizer was read from."""

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
_FAMILIES = {
    "PreTrainedTokenizer": "generic",
    "TokenizersBackend": "generic",
    "BertTokenizer": "bert",
    "GPT2Tokenizer": "gpt2",
}
"""The classes of `transformers` that gacc reads itself, without `Fast` at the end of their names."""
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_DEFAULT_ROLES: dict[str | None, dict[str, str]] = {
    "bert": {f"{token.strip('[]').lower()}_token": token for token in backends.BERT_SPECIAL},
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), backends.END_OF_TEXT),
}


def load(name: str, key: str, run_dir: Path | None = None) -> Tokenizer:
    """Loads a tokenizer from a hub name, a folder, a run folder or a file of the `tokenizers` library."""
    path = hub.local(name, key, run_dir)
    if not path.is_file():
        path = hub.fetch(name, list(tokenizer_files.PATTERNS), key, run_dir) / "tokenizer.json"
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
        if path.name == "tokenizer.json":
            return _from_folder(folder)
        return Tokenizer(_backend(path))
    except InputError:
        raise
    except Exception as error:  # The libraries raise no narrower class.
        raise _unreadable(f"{key}={name}", error) from None


def load_saved(folder: Path, key: str) -> Tokenizer:
    """Loads a tokenizer that `Tokenizer.save` wrote, exactly as it was."""
    source = folder / KEPT_SOURCE if (folder / KEPT_SOURCE).is_dir() else None
    try:
        return Tokenizer(_backend(folder / "tokenizer.json"), _config(folder), read_templates(folder), source)
    except Exception as error:  # The library raises no narrower class.
        raise _unreadable(f"{key}: {folder}", error) from None


def from_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _unreadable(what: str, error: Exception) -> InputError:
    return InputError(
        f"{what}: cannot read the tokenizer ({first_line(error)}). Give a folder that `save_pretrained` wrote "
        "with a tokenizer.json, or that file."
    )


def _from_folder(folder: Path) -> Tokenizer:
    config = _config(folder)
    family = family_of(folder)
    if (folder / "tokenizer.json").is_file():
        backend = _backend(folder / "tokenizer.json")
        defaults = _default_roles(folder, family, config)
        config = {role: token for role, token in defaults.items() if backend.token_to_id(token) is not None} | config
    else:
        if family is None:
            built = _through_transformers(folder, config)
            if built is not None:
                return built
        config = _DEFAULT_ROLES.get(family, {}) | config
        backend = _from_vocabulary(folder, config)
    _add_tokens(backend, folder, config)
    has_frame = backend.num_special_tokens_to_add(is_pair=False) > 0
    if family == "bert" and not has_frame and "cls_token" in config and "sep_token" in config:
        backends.frame_as_bert(backend, content(config["cls_token"]), content(config["sep_token"]))
    tokenizer_options.apply(backend, config)
    return Tokenizer(backend, config, read_templates(folder), folder)


def _default_roles(folder: Path, family: str | None, config: Config) -> dict[str, str]:
    """The special tokens that the tokenizer's class has unless the settings name others."""
    if family is not None or class_family(config) == "generic":
        return _DEFAULT_ROLES.get(family, {})
    with contextlib.suppress(Exception):  # Each class fails in its own way. The usual spellings then serve.
        return _roles(from_transformers(folder))
    return {}


def _roles(theirs: Any) -> dict[str, str]:
    """The special tokens of a `transformers` tokenizer, by role."""
    tokens = {role: getattr(theirs, role) for role in _ROLES}
    return {role: str(token) for role, token in tokens.items() if token is not None}


def _through_transformers(folder: Path, config: Config) -> Tokenizer | None:
    """The tokenizer that its class builds from older files. None if that fails and gacc can read them as RoBERTa's."""
    try:
        if find_spec("transformers") is None:
            raise ImportError("its class needs transformers, which is not installed")
        theirs = from_transformers(folder)
        if not hasattr(theirs, "backend_tokenizer"):
            raise TypeError(
                f"{type(theirs).__name__} is written in Python, and gacc needs one of the tokenizers library"
            )
    except Exception as error:
        named_class_failed = "tokenizer_class" in config and not isinstance(error, ImportError)
        if named_class_failed or not _is_roberta(folder):
            raise
        log.warning(
            "The tokenizer in %s is taken as its files have it, which its class in transformers may not: %s.",
            folder,
            first_line(error),
        )
        return None
    backend = tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    config = {"tokenizer_class": type(theirs).__name__} | config | _roles(theirs)
    return Tokenizer(backend, config, read_templates(folder), folder)


def class_family(config: Config) -> str | None:
    """The family of the class that the settings name. None if they name none, or one that gacc does not know."""
    return _FAMILIES.get(class_name(config))


def class_name(config: Config) -> str:
    """The class that the settings name, without `Fast` at its end. Empty if they name none."""
    name: str = config.get("tokenizer_class") or ""
    return name.removesuffix("Fast")


def family_of(folder: Path) -> str | None:
    """The tokenizer's family: `generic`, `bert` or `gpt2`. None for a class that only `transformers` knows."""
    config = _config(folder)
    model_type: str | None = read_json(folder / "config.json").get("model_type")
    if model_type not in (None, "bert", "gpt2"):
        return None
    if config.get("tokenizer_class"):
        return class_family(config)
    if model_type is not None:
        return model_type
    if (folder / "tokenizer.json").is_file():
        return "generic"
    if (folder / "vocab.txt").is_file():
        return "bert"
    return None if _is_roberta(folder) else "gpt2"


def _is_roberta(folder: Path) -> bool:
    return {"<s>", "</s>"} <= read_json(folder / "vocab.json").keys()


def _from_vocabulary(folder: Path, config: Config) -> tokenizers.Tokenizer:
    """Builds a tokenizer from the files that BERT, GPT-2 and RoBERTa were first published with."""
    if (folder / "vocab.txt").is_file():
        tokens = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
        vocabulary = {token: id for id, token in enumerate(tokens)}
        return backends.wordpiece(vocabulary, content(config.get("unk_token", "[UNK]")))
    backend = backends.byte_level(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    if _is_roberta(folder):
        usual = ("<s>", "</s>", "<pad>", "<unk>", "<mask>")
        backend.add_special_tokens([token for token in usual if backend.token_to_id(token) is not None])
        ids = backend.get_vocab()
        end = ("</s>", ids["</s>"])
        start = ("<s>", ids["<s>"])
        backend.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    return backend


def _add_tokens(backend: tokenizers.Tokenizer, folder: Path, config: Config) -> None:
    """Adds the tokens that the settings list, which `tokenizer.json` need not hold."""
    special = {content(token): token for token in _special_tokens(config)}
    if "added_tokens_decoder" in config:
        listed = {int(id): token for id, token in config["added_tokens_decoder"].items()}
    else:
        listed = {
            id: {"content": text, "special": text in special, "normalized": text not in special}
            for text, id in read_json(folder / "added_tokens.json").items()
            if id not in backend.get_added_tokens_decoder()
        }
    for id, token in sorted(listed.items()):
        added = _added(token)
        if backend.get_added_tokens_decoder().get(id) != added:
            backend.add_tokens([added])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([_added(token) for text, token in special.items() if text not in known])


def _special_tokens(config: Config) -> Iterator[Any]:
    """Every special token that the settings name, in the order in which new ones get their ids."""
    for role in _ROLES:
        if config.get(role):
            yield config[role]
    for key, token in config.items():
        if key.endswith("_token") and isinstance(token, str) and token:
            yield token
    others = config.get("extra_special_tokens")
    if not others:
        others = config.get("additional_special_tokens")  # Its name in `transformers` 4.
    if isinstance(others, dict):
        yield from others.values()
    elif others:
        yield from others


def _added(token: Any) -> AddedToken:
    """The settings give a token as an object with its flags, or as the text of a special token."""
    if not isinstance(token, dict):
        return AddedToken(content(token), special=True)
    flags = {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(content(token), **flags)


def _config(folder: Path) -> Config:
    return {key: value for key, value in tokenizer_files.read_config(folder).items() if value is not None}


def _backend(path: Path) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(read_text(path))
    backend.no_truncation()
    backend.no_padding()
    return backend
