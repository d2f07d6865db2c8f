"""Changing the JSON files of an exported tokenizer. A file that needs no change keeps its bytes."""

import json
from pathlib import Path
from typing import Any

from gacc.launcher.io.files import write_atomically
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.data.tokenizers.tokenizer_files import CONFIG, SPECIAL_TOKENS, Config, read_json

# The two values of `model_input_names`.
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
WITHOUT_TYPES = ["input_ids", "attention_mask"]


def update_file(path: Path, changes: Config) -> None:
    """Sets some keys of a JSON file."""
    before = read_json(path)
    after = before | changes
    if after != before:
        write_atomically(path, json.dumps(after, indent=2, ensure_ascii=False))


def update_settings(folder: Path, changes: Config) -> None:
    """Sets keys of `tokenizer_config.json`, and of the older `special_tokens_map.json` where that has them too."""
    settings = read_json(folder / CONFIG)
    update_file(folder / CONFIG, _differing(settings, changes))

    special_tokens = read_json(folder / SPECIAL_TOKENS)
    repeated = {key: value for key, value in changes.items() if key in special_tokens}
    update_file(folder / SPECIAL_TOKENS, _differing(special_tokens, repeated))


def _differing(settings: Config, changes: Config) -> Config:
    """Those of `changes` that `settings` lacks. A token that has the right text keeps its flags."""
    return {key: value for key, value in changes.items() if without_flags(settings.get(key)) != value}


def without_flags(value: Any) -> Any:
    """A setting in which each special token is only its text."""
    if isinstance(value, list):
        return [without_flags(each) for each in value]
    if isinstance(value, dict) and "content" in value:
        return value["content"]
    return value


def unnamed_tokens(tokenizer: Tokenizer, settings: Config) -> Config:
    """The special tokens that `settings` lacks, and that the run knew from a class's defaults or by their spelling."""
    skipped = set(settings)
    if tokenizer.mask_id is None:  # A decoder's `<s>` and `</s>` are spelt like an encoder's first token and separator.
        skipped |= {"cls_token", "sep_token"}
    return {role: token for role, token in tokenizer.named_tokens.items() if role not in skipped}


def has_token_types(model_config: Config) -> bool:
    types = model_config.get("type_vocab_size")
    return types is not None and types > 1
