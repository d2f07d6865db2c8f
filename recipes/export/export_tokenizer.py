"""The tokenizer's files in an export: those that it was read from, changed only where a loader would go wrong.

`tokenizers` reads `tokenizer.json` alone. A class of `transformers` may rebuild that from its own defaults and the
options in `tokenizer_config.json`. llama.cpp's converter reads `tokenizer.model` and those options, or asks the class.
"""

import json
import logging
from pathlib import Path

import tokenizers

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.tokenizers import loading, tokenizer_files, tokenizer_options
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.data.tokenizers.tokenizer_files import (
    ADDED_TOKENS,
    BACKEND,
    CONFIG,
    SPECIAL_TOKENS,
    Config,
    read_json,
)
from gacc.recipes.export import chat_templates, tokenizer_class
from gacc.recipes.export.tokenizer_settings import (
    WITH_TYPES,
    WITHOUT_TYPES,
    has_token_types,
    unnamed_tokens,
    update_file,
    update_settings,
    without_flags,
)
from gacc.recipes.hub import companions, model_files

log = logging.getLogger(__name__)

_BERT_DEFAULTS = {"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True}
_ADDS_BOS = {
    "LlamaTokenizer": True,
    "CodeLlamaTokenizer": True,
    "GemmaTokenizer": True,
    "CohereTokenizer": True,
    "GPTNeoXTokenizer": False,
}
"""The classes that in `transformers` 4 frame a text by their options alone, with their default `add_bos_token`."""


def write_tokenizer(corpus: Corpus, config: Config, folder: Path, pad_id: int | None, feeds_types: bool) -> None:
    """Writes the tokenizer into `folder`, beside the model that `config` describes."""
    tokenizer = corpus.tokenizer
    for path in tokenizer_files.listed(folder):  # These are the model's own, and the run may have taken another.
        path.unlink()
    source = _source_folder(corpus)
    if source is None:
        tokenizer.save(folder)
    else:
        _require_readable(source)
        tokenizer_files.copy(source, folder)
        _remove_stray_files(folder)
        _update_backend(tokenizer, folder)
    chat_templates.write_templates(corpus, folder)

    settings = tokenizer_files.read_config(folder)
    # With no class named, `AutoTokenizer` goes by the type in the config.json that lay beside the files.
    is_beside_its_model = corpus.data.tokenizer is None and (folder / "config.json").is_file()
    is_unnamed = not settings.get("tokenizer_class") and not is_beside_its_model
    if is_unnamed or (source is None and loading.class_family(settings) == "generic"):
        tokenizer_class.name_generic_class(tokenizer, config, folder)
    update_settings(folder, _options(tokenizer, folder))
    tokenizer_class.make_auto_tokenizer_agree(tokenizer, config, folder)
    update_settings(folder, _task_settings(corpus, config, folder, pad_id, feeds_types))


def _source_folder(corpus: Corpus) -> Path | None:
    """The folder with the files that the run's tokenizer was read from, if there is one.

    Older runs kept no copy of them. The files that the config names then serve, if they still give that tokenizer.
    """
    trained = corpus.tokenizer
    if trained.source is not None:
        return trained.source
    try:
        named = corpus.named_tokenizer()
    except InputError:
        return None
    if named is None:
        return None
    is_same = named.vocabulary_digest == trained.vocabulary_digest and named.named_tokens == trained.named_tokens
    return named.source if is_same else None


def _require_readable(source: Path) -> None:
    """Names a damaged file. Training never reads the run's copies, so the export is the first to notice."""
    for name in BACKEND, CONFIG, SPECIAL_TOKENS, ADDED_TOKENS:
        path = source / name
        try:
            read_json(path)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"The export cannot read {path}: {first_line(error)}. Mend or restore it.") from None


def _remove_stray_files(folder: Path) -> None:
    """Removes the copied files that are only named like a tokenizer's, such as a user's `tokenization_test.py`."""
    needed = model_files.files_of_the_model(folder)
    stray = [path for path in tokenizer_files.listed(folder) if path not in needed]
    for path in stray:
        path.unlink(missing_ok=True)
    if stray:
        reasons = {path.name: companions.NOT_THE_MODELS for path in stray}
        log.warning("%s", companions.left_out_message("the tokenizer's folder", reasons))


def _update_backend(tokenizer: Tokenizer, folder: Path) -> None:
    """Puts what was trained into `tokenizer.json`, and any new tokens into the other files that list them."""
    path = folder / BACKEND
    if path.is_file():
        trained = json.loads(tokenizer.backend.to_str())
        as_read = json.loads(tokenizers.Tokenizer.from_file(str(path)).to_str())
        parts = [part for part in trained if part not in ("truncation", "padding")]
        update_file(path, {part: trained[part] for part in parts if trained[part] != as_read[part]})
        known_ids = {str(token["id"]) for token in as_read["added_tokens"]}
    else:
        write_atomically(path, tokenizer.backend.to_str())
        base_size = tokenizer.backend.get_vocab_size(with_added_tokens=False)
        known_ids = {id for id in tokenizer.added_tokens if int(id) < base_size}
    _list_new_tokens(tokenizer, folder, known_ids)


def _list_new_tokens(tokenizer: Tokenizer, folder: Path, known_ids: set[str]) -> None:
    """Lists the tokens that the run added in the settings. The source's vocabulary already had `known_ids`."""
    listed = read_json(folder / CONFIG).get("added_tokens_decoder", {})
    in_older_file = {str(id) for id in read_json(folder / ADDED_TOKENS).values()}
    known_ids = known_ids | set(listed) | in_older_file
    added = tokenizer.added_tokens
    new = {token["content"]: int(id) for id, token in added.items() if id not in known_ids}
    if not new:
        return

    if not listed:  # Once the settings list the added tokens, `transformers` no longer reads the older files.
        special = read_json(folder / SPECIAL_TOKENS)
        update_settings(folder, {key: without_flags(tokens) for key, tokens in special.items()})
    unlisted = {id: token for id, token in added.items() if id not in listed}
    update_file(folder / CONFIG, {"added_tokens_decoder": listed | unlisted})
    if (folder / ADDED_TOKENS).is_file() or (folder / "tokenizer.model").is_file():
        update_file(folder / ADDED_TOKENS, new)


def _options(tokenizer: Tokenizer, folder: Path) -> Config:
    """The options whose values, or defaults in `transformers` 4 or 5, would override what was trained."""
    settings = tokenizer_files.read_config(folder)
    pipeline = tokenizer_options.pipeline(tokenizer.backend)
    normalizer = pipeline["normalizer"] or {}
    pre_tokenizer = pipeline["pre_tokenizer"] or {}

    options: Config = {}
    if normalizer.get("type") == "BertNormalizer" and loading.class_family(settings) != "generic":
        for option, field in tokenizer_options.BERT_OPTIONS.items():
            if normalizer[field] != settings.get(option, _BERT_DEFAULTS[option]):
                options[option] = normalizer[field]
    if pre_tokenizer.get("add_prefix_space"):
        options["add_prefix_space"] = True
    if loading.class_name(settings) == "LlamaTokenizer" and _is_sentencepiece_without_prefix(tokenizer):
        options["add_prefix_space"] = False
    return options | _frame_options(tokenizer, settings)


def _is_sentencepiece_without_prefix(tokenizer: Tokenizer) -> bool:
    """Whether spaces are spelt as in SentencePiece, and none is put before a text. llama.cpp adds one by default."""
    spelt = "".join(tokenizer.backend.encode("a a", add_special_tokens=False).tokens)
    return spelt == "a▁a"


def _frame_options(tokenizer: Tokenizer, settings: Config) -> Config:
    """`add_bos_token` and `add_eos_token`, where a loader would otherwise frame a text differently from training."""
    opening, closing = tokenizer.frame
    trained = {"add_bos_token": bool(opening), "add_eos_token": bool(closing)}
    class_name = loading.class_name(settings)
    defaults = trained  # Most classes take the frame from `tokenizer.json`.
    if class_name in _ADDS_BOS:
        defaults = {"add_bos_token": _ADDS_BOS[class_name], "add_eos_token": False}
    return {option: value for option, value in trained.items() if value != settings.get(option, defaults[option])}


def _task_settings(corpus: Corpus, config: Config, folder: Path, pad_id: int | None, feeds_types: bool) -> Config:
    """The settings by which a call of the tokenizer gives the model the inputs that it was trained on."""
    tokenizer = corpus.tokenizer
    settings = tokenizer_files.read_config(folder)
    family = loading.family_of(folder)

    changes: Config = {}
    input_names = _input_names(corpus, config, feeds_types)
    default_names = WITH_TYPES if family == "bert" else None
    if input_names is not None and input_names != settings.get("model_input_names", default_names):
        changes["model_input_names"] = input_names
    if corpus.style == "masked" and family == "generic":
        changes |= unnamed_tokens(tokenizer, settings)
    if corpus.style == "labelled":
        changes |= {"padding_side": "right", "truncation_side": "right", "model_max_length": corpus.data.seq_len}
        if corpus.rules.literal:
            changes["split_special_tokens"] = True
        if pad_id is not None:
            changes["pad_token"] = tokenizer.backend.id_to_token(pad_id)
    return changes


def _input_names(corpus: Corpus, config: Config, feeds_types: bool) -> list[str] | None:
    """The `model_input_names` that the export needs, with or without token types. None if either will do."""
    if corpus.data.pair_field is not None:
        return WITH_TYPES if feeds_types else WITHOUT_TYPES
    if any(corpus.tokenizer.backend.encode("a").type_ids):  # Training gave a single text no token types.
        return WITHOUT_TYPES
    if has_token_types(config):  # They are needed for pairs of texts, and a generic tokenizer omits them.
        return WITH_TYPES
    return None
