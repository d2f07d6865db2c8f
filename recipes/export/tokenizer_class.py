"""Which class `AutoTokenizer` loads an export with. It must give the ids that the run trained on.

A model's own class may rebuild the tokenizer from its defaults. Where that changes the ids, the export names the
generic class, which takes `tokenizer.json` as it stands.
"""

from importlib.util import find_spec
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import write_atomically
from gacc.launcher.io.text import first_line
from gacc.recipes.data.tokenizers import loading, tokenizer_files, tokenizer_options
from gacc.recipes.data.tokenizers.tokenizer import GENERIC_CLASS, Tokenizer
from gacc.recipes.data.tokenizers.tokenizer_files import CONFIG, Config
from gacc.recipes.export import tokenizer_check
from gacc.recipes.export.tokenizer_settings import (
    WITH_TYPES,
    WITHOUT_TYPES,
    has_token_types,
    unnamed_tokens,
    update_file,
)

_OWN_CLASS_FILE = "tokenization_as_saved.py"
_OWN_CLASS = f'''from transformers import {GENERIC_CLASS}


class TokenizerAsSaved({GENERIC_CLASS}):
    """Takes tokenizer.json as it stands."""
'''


def make_auto_tokenizer_agree(tokenizer: Tokenizer, model_config: Config, folder: Path) -> None:
    """Tries the named class, then the generic one, then one in the export itself. Refuses the export if none agrees."""
    if _is_known_to_agree(tokenizer, folder):
        return
    settings = tokenizer_files.read_config(folder)
    is_generic = loading.class_family(settings) == "generic"
    if find_spec("transformers") is None:  # No class can be tried, so take the safest.
        if not is_generic:
            name_generic_class(tokenizer, model_config, folder)
        if model_config.get("model_type") == "qwen2" and loading.class_name(settings) != "Qwen2Tokenizer":
            _add_own_class(folder)
        return

    if not _is_rebuilt_by_transformers_4(settings) and _difference(tokenizer, folder) is None:
        return
    if not is_generic:
        name_generic_class(tokenizer, model_config, folder)
        if _difference(tokenizer, folder) is None:
            return
    _add_own_class(folder)
    difference = _difference(tokenizer, folder)
    if difference is not None:
        raise InputError(
            f"AutoTokenizer on this export {difference}, so it is not written. `gacc export --plain` writes the "
            "weights alone, and the run's tokenizer/tokenizer.json gives the trained ids."
        )


def name_generic_class(tokenizer: Tokenizer, model_config: Config, folder: Path) -> None:
    """Names the generic class, and writes out the settings that the other class had by default."""
    settings = tokenizer_files.read_config(folder)
    changes = unnamed_tokens(tokenizer, settings)
    if "model_input_names" not in settings:
        changes["model_input_names"] = WITH_TYPES if has_token_types(model_config) else WITHOUT_TYPES
    if "auto_map" in settings:
        changes["auto_map"] = {}
    changes["tokenizer_class"] = GENERIC_CLASS
    update_file(folder / CONFIG, changes)


def _add_own_class(folder: Path) -> None:
    """For some types, such as Qwen2, `transformers` 5 ignores the named class unless the folder has one of its own.

    It then takes the named class after all, and runs this file only under `trust_remote_code=True`.
    """
    write_atomically(folder / _OWN_CLASS_FILE, _OWN_CLASS)
    own_class = f"{Path(_OWN_CLASS_FILE).stem}.TokenizerAsSaved"
    update_file(folder / CONFIG, {"auto_map": {"AutoTokenizer": [None, own_class]}})


def _is_known_to_agree(tokenizer: Tokenizer, folder: Path) -> bool:
    """Whether the class is one that gacc knows, and builds the steps that the tokenizer has."""
    pipeline = tokenizer_options.pipeline(tokenizer.backend)
    normalizer = pipeline["normalizer"] or {}
    pre_tokenizer = pipeline["pre_tokenizer"] or {}
    step_types = (normalizer.get("type"), pre_tokenizer.get("type"))
    family = loading.family_of(folder)
    if family == "bert":
        return step_types == ("BertNormalizer", "BertPreTokenizer") and bool(normalizer["clean_text"])
    if family == "gpt2":
        return step_types == (None, "ByteLevel") and bool(pre_tokenizer["use_regex"])
    return family == "generic"


def _is_rebuilt_by_transformers_4(settings: Config) -> bool:
    """Whether `transformers` 4 ignores `tokenizer.json`, and adds spaces where 5 does not."""
    is_legacy = settings.get("legacy") is not False
    return loading.class_name(settings) == "LlamaTokenizer" and is_legacy and bool(settings.get("add_prefix_space"))


def _difference(tokenizer: Tokenizer, folder: Path) -> str | None:
    """What `AutoTokenizer` does wrong on the folder, as part of a sentence. None if it gives the trained ids."""
    try:
        agrees = tokenizer_check.agrees(tokenizer, loading.from_transformers(folder))
    except Exception as error:  # Each class fails in its own way.
        return f"fails ({first_line(error)})"
    return None if agrees else "gives other ids than were trained"
