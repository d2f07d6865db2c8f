"""The tokenizer's files in an export: those that it was read from, changed only where a loader would go wrong.

`tokenizers` reads `tokenizer.json` alone. A class of `transformers` may rebuild that from its own defaults and the
options in `tokenizer_config.json`. llama.cpp's converter reads `tokenizer.model` and those options, or asks the class.
"""

import contextlib
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.tokenizers import loading, tokenizer_files, tokenizer_options
from gacc.recipes.data.tokenizers.tokenizer import GENERIC_CLASS, Tokenizer
from gacc.recipes.data.tokenizers.tokenizer_files import (
    ADDED_TOKENS,
    BACKEND,
    CONFIG,
    SPECIAL_TOKENS,
    Config,
    read_json,
)
from gacc.recipes.export import tokenizer_check

_WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
_WITHOUT_TYPES = ["input_ids", "attention_mask"]
_BERT_DEFAULTS = {"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True}
_ADDS_BOS = dict.fromkeys(("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer"), True)
_ADDS_BOS |= {"GPTNeoXTokenizer": False}
"""The classes that in `transformers` 4 frame a text by their options alone, with their default `add_bos_token`."""
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_OWN_CLASS_FILE = "tokenization_as_saved.py"
_OWN_CLASS = f'''from transformers import {GENERIC_CLASS}


class TokenizerAsSaved({GENERIC_CLASS}):
    """Takes tokenizer.json as it stands."""
'''


def write_tokenizer(corpus: Corpus, config: Config, folder: Path, pad_id: int | None, feeds_types: bool) -> None:
    """Writes the tokenizer into `folder`, beside the model that `config` describes."""
    tokenizer = corpus.tokenizer
    for path in tokenizer_files.listed(folder):  # The model's own, if the run took another tokenizer.
        path.unlink()
    source = tokenizer.source or _unkept_source(corpus)
    if source is None:
        tokenizer.save(folder)
    else:
        _require_readable(source)
        tokenizer_files.copy(source, folder)
        _update_backend(tokenizer, folder)
    _update_templates(corpus, folder)

    settings = tokenizer_files.read_config(folder)
    # With no class named, `AutoTokenizer` goes by the type in the config.json that lay beside the files.
    is_beside_its_model = corpus.data.tokenizer is None and (folder / "config.json").is_file()
    is_unnamed = not settings.get("tokenizer_class") and not is_beside_its_model
    if is_unnamed or (source is None and loading.class_family(settings) == "generic"):
        _name_generic_class(tokenizer, config, folder)
    _update_settings(folder, _options(tokenizer, folder))
    _make_auto_tokenizer_agree(tokenizer, config, folder)
    _update_settings(folder, _task_settings(corpus, config, folder, pad_id, feeds_types))


def _unkept_source(corpus: Corpus) -> Path | None:
    """The files of a run's tokenizer that a release did not keep, if they are in reach and still that tokenizer's."""
    with contextlib.suppress(InputError):
        named = corpus.named_tokenizer()
        if named and named.vocabulary_digest == corpus.tokenizer.vocabulary_digest:
            return named.source if named.named_tokens == corpus.tokenizer.named_tokens else None
    return None


def _require_readable(source: Path) -> None:
    """Training reads only some of these files, and the run's copies of them not at all."""
    for path in (source / name for name in (BACKEND, CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)):
        try:
            read_json(path)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"The export cannot read {path}: {first_line(error)}. Mend or restore it.") from None


def _update_backend(tokenizer: Tokenizer, folder: Path) -> None:
    """Puts what was trained into `tokenizer.json`, and any new tokens into the other files that list them."""
    trained = json.loads(tokenizer.backend.to_str())
    if (folder / BACKEND).is_file():
        as_read = json.loads(tokenizers.Tokenizer.from_file(str(folder / BACKEND)).to_str())
        parts = trained.keys() - {"truncation", "padding"}
        _update(folder / BACKEND, {part: trained[part] for part in parts if trained[part] != as_read[part]})
        known = {str(token["id"]) for token in as_read["added_tokens"]}
    else:
        write_atomically(folder / BACKEND, tokenizer.backend.to_str())
        known = {id for id in tokenizer.added_tokens if int(id) < tokenizer.backend.get_vocab_size(False)}
    listed = read_json(folder / CONFIG).get("added_tokens_decoder", {})
    known |= {*listed, *map(str, read_json(folder / ADDED_TOKENS).values())}
    added = tokenizer.added_tokens
    if new := {token["content"]: int(id) for id, token in added.items() if id not in known}:
        # Once the settings list the added tokens, `transformers` no longer reads the older files.
        special = {} if listed else read_json(folder / SPECIAL_TOKENS)
        _update_settings(folder, {key: _without_flags(tokens) for key, tokens in special.items()})
        _update(folder / CONFIG, {"added_tokens_decoder": listed | {id: added[id] for id in added if id not in listed}})
        if (folder / ADDED_TOKENS).is_file() or (folder / "tokenizer.model").is_file():
            _update(folder / ADDED_TOKENS, new)


def _update_templates(corpus: Corpus, folder: Path) -> None:
    """Makes every copy of a chat template the one that the run has."""
    templates = corpus.tokenizer.chat_templates
    in_settings = read_json(folder / CONFIG).get("chat_template")
    is_changed = templates != tokenizer_files.templates_by_name(tokenizer_files.read_templates(folder), in_settings)
    if is_changed:
        for path in tokenizer_files.listed(folder, tokenizer_files.TEMPLATES):
            path.unlink()
        for name, text in templates.items():
            write_atomically(folder / tokenizer_files.template_path(name), text)
    if not (is_changed or corpus.templates_in_use() or corpus.data.tokenizer):
        return
    if in_settings and tokenizer_files.templates_by_name({}, in_settings) != templates:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        _update(folder / CONFIG, {"chat_template": templates["default"] if [*templates] == ["default"] else named})
    for path in (folder / name for name in _PROCESSOR_FILES):
        if "default" in templates and "chat_template" in read_json(path):
            _update(path, {"chat_template": templates["default"]})
    if not templates:  # It was written for the model's own tokenizer.
        (folder / "chat_template.json").unlink(missing_ok=True)


def _options(tokenizer: Tokenizer, folder: Path) -> Config:
    """The options whose values, or defaults in `transformers` 4 or 5, would override what was trained."""
    settings = tokenizer_files.read_config(folder)
    pipeline = tokenizer_options.pipeline(tokenizer.backend)
    options: Config = {}
    normalizer, pre_tokenizer = pipeline["normalizer"] or {}, pipeline["pre_tokenizer"] or {}
    if normalizer.get("type") == "BertNormalizer" and loading.class_family(settings) != "generic":
        trained = {option: normalizer[field] for option, field in tokenizer_options.BERT_OPTIONS.items()}
        options |= {key: value for key, value in trained.items() if value != settings.get(key, _BERT_DEFAULTS[key])}
    if pre_tokenizer.get("add_prefix_space"):
        options["add_prefix_space"] = True
    name = _class_name(settings)
    if name == "LlamaTokenizer" and _is_pieces_with_no_prefix(tokenizer):
        options["add_prefix_space"] = False
    before, after = map(bool, tokenizer.frame)
    if before != settings.get("add_bos_token", _ADDS_BOS.get(name, before)):
        options["add_bos_token"] = before
    if after != settings.get("add_eos_token", after and name not in _ADDS_BOS):
        options["add_eos_token"] = after
    return options


def _is_pieces_with_no_prefix(tokenizer: Tokenizer) -> bool:
    """Whether spaces are spelt as in SentencePiece, and none is put before a text, which llama.cpp does by default."""
    spelt = "".join(tokenizer.backend.encode("a a", add_special_tokens=False).tokens)
    return spelt == "a▁a"


def _task_settings(corpus: Corpus, config: Config, folder: Path, pad_id: int | None, feeds_types: bool) -> Config:
    """The settings by which a call of the tokenizer gives the model the inputs that it was trained on."""
    tokenizer = corpus.tokenizer
    settings = tokenizer_files.read_config(folder)
    changes: Config = {}
    names = None
    if corpus.data.pair_field is not None:
        names = _WITH_TYPES if feeds_types else _WITHOUT_TYPES
    elif any(tokenizer.backend.encode("a").type_ids):  # A single text is fed with no token types.
        names = _WITHOUT_TYPES
    elif _has_token_types(config):  # For pairs of texts. A generic tokenizer omits them.
        names = _WITH_TYPES
    family = loading.family_of(folder)
    if names and names != settings.get("model_input_names", _WITH_TYPES if family == "bert" else None):
        changes["model_input_names"] = names
    if corpus.style == "masked" and family == "generic":
        changes |= _unnamed_tokens(tokenizer, settings)
    if corpus.style == "labelled":
        changes |= {"padding_side": "right", "truncation_side": "right", "model_max_length": corpus.data.seq_len}
        if corpus.rules.literal:
            changes["split_special_tokens"] = True
        if pad_id is not None:
            changes["pad_token"] = tokenizer.backend.id_to_token(pad_id)
    return changes


def _make_auto_tokenizer_agree(tokenizer: Tokenizer, config: Config, folder: Path) -> None:
    """Takes the tokenizer out of the hands of a class that would rebuild it otherwise than it was trained."""
    if _is_known_to_agree(tokenizer, folder):
        return
    settings = tokenizer_files.read_config(folder)
    is_generic = loading.class_family(settings) == "generic"
    if find_spec("transformers") is None:  # No class can be tried, so none is relied on that can be done without.
        if not is_generic:
            _name_generic_class(tokenizer, config, folder)
        if config.get("model_type") == "qwen2" and _class_name(settings) != "Qwen2Tokenizer":
            _add_own_class(folder)
        return
    if not _is_converted_anew_by_4(settings) and _difference(tokenizer, folder) is None:
        return
    if not is_generic:
        _name_generic_class(tokenizer, config, folder)
        if _difference(tokenizer, folder) is None:
            return
    _add_own_class(folder)
    if difference := _difference(tokenizer, folder):
        raise InputError(
            f"AutoTokenizer on this export {difference}, so it is not written. `gacc export --plain` writes the "
            "weights alone, and the run's tokenizer/tokenizer.json gives the trained ids."
        )


def _is_converted_anew_by_4(settings: Config) -> bool:
    """Whether `transformers` 4 ignores `tokenizer.json`, and adds spaces where 5 does not."""
    is_legacy = settings.get("legacy") is not False
    return _class_name(settings) == "LlamaTokenizer" and is_legacy and bool(settings.get("add_prefix_space"))


def _class_name(settings: Config) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")


def _add_own_class(folder: Path) -> None:
    """For some types, such as Qwen2, `transformers` 5 ignores the named class unless the folder has one of its own.

    It then takes the named class after all, and runs this file only under `trust_remote_code=True`.
    """
    write_atomically(folder / _OWN_CLASS_FILE, _OWN_CLASS)
    own_class = f"{Path(_OWN_CLASS_FILE).stem}.TokenizerAsSaved"
    _update(folder / CONFIG, {"auto_map": {"AutoTokenizer": [None, own_class]}})


def _is_known_to_agree(tokenizer: Tokenizer, folder: Path) -> bool:
    """Whether the class is one that gacc knows, and builds the steps that the tokenizer has."""
    pipeline = tokenizer_options.pipeline(tokenizer.backend)
    steps = [step and step["type"] for step in (pipeline["normalizer"], pipeline["pre_tokenizer"])]
    family = loading.family_of(folder)
    if family == "bert":
        return steps == ["BertNormalizer", "BertPreTokenizer"] and pipeline["normalizer"]["clean_text"]
    if family == "gpt2":
        return steps == [None, "ByteLevel"] and pipeline["pre_tokenizer"]["use_regex"]
    return family == "generic"


def _difference(tokenizer: Tokenizer, folder: Path) -> str | None:
    try:
        agrees = tokenizer_check.agrees(tokenizer, loading.from_transformers(folder))
    except Exception as error:  # Each class fails in its own way.
        return f"fails ({first_line(error)})"
    return None if agrees else "gives other ids than were trained"


def _name_generic_class(tokenizer: Tokenizer, config: Config, folder: Path) -> None:
    """Names the class that takes `tokenizer.json` as it stands, with what the other class had by default."""
    settings = tokenizer_files.read_config(folder)
    defaults = {"model_input_names": _WITH_TYPES if _has_token_types(config) else _WITHOUT_TYPES}
    changes = _unnamed_tokens(tokenizer, settings) | {key: x for key, x in defaults.items() if key not in settings}
    if "auto_map" in settings:
        changes["auto_map"] = {}
    _update(folder / CONFIG, changes | {"tokenizer_class": GENERIC_CLASS})


def _unnamed_tokens(tokenizer: Tokenizer, settings: Config) -> Config:
    """The special tokens that the run knew from a class's defaults, or by their usual spelling."""
    # A decoder's `<s>` and `</s>` are spelt like an encoder's first token and separator.
    skipped = ("cls_token", "sep_token") if tokenizer.mask_id is None else ()
    return {role: token for role, token in tokenizer.named_tokens.items() if role not in (*settings, *skipped)}


def _has_token_types(config: Config) -> bool:
    return (config.get("type_vocab_size") or 0) > 1


def _update_settings(folder: Path, changes: Config) -> None:
    """Changes `tokenizer_config.json`, and the older file too where that names the same special tokens."""
    for path in (folder / CONFIG, folder / SPECIAL_TOKENS):
        before = read_json(path)
        differing = {key: value for key, value in changes.items() if _without_flags(before.get(key)) != value}
        _update(path, {key: value for key, value in differing.items() if path.name == CONFIG or key in before})


def _without_flags(value: Any) -> Any:
    """A setting in which each special token is only its text."""
    if isinstance(value, list):
        return list(map(_without_flags, value))
    return value["content"] if isinstance(value, dict) and "content" in value else value


def _update(path: Path, changes: Config) -> None:
    """Changes some keys of a JSON file. One that has them all already keeps its bytes."""
    before = read_json(path)
    if before | changes != before:
        write_atomically(path, json.dumps(before | changes, indent=2, ensure_ascii=False))
