"""The tokenizer's files in an export."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gacc.launcher.io.text import first_line
from gacc.recipes.text import loading
from gacc.recipes.text.corpus import Corpus

log = logging.getLogger(__name__)

_SAMPLE = " A naïve Test,  of 12345 tokens: 文字.\n\tNext"
_WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
_WITHOUT_TYPES = ["input_ids", "attention_mask"]


def write_tokenizer(
    corpus: Corpus, config: dict[str, Any], folder: Path, pad_id: int | None, feeds_types: bool
) -> None:
    """Writes the tokenizer into `folder`, beside the model that `config` describes."""
    tokenizer = corpus.tokenizer
    changes: dict[str, Any] = {}
    if corpus.data.pair_field is not None:
        changes["model_input_names"] = _WITH_TYPES if feeds_types else _WITHOUT_TYPES
    elif any(tokenizer.backend.encode("a").type_ids):  # A single text is fed with no token types.
        changes["model_input_names"] = _WITHOUT_TYPES
    elif (config.get("type_vocab_size") or 0) > 1:  # For pairs of texts. A generic tokenizer omits them.
        changes["model_input_names"] = _WITH_TYPES
    if corpus.style == "labelled":
        changes |= {
            "padding_side": "right",
            "truncation_side": "right",
            "model_max_length": corpus.data.seq_len,
        }
        changes |= {"split_special_tokens": True} if corpus.rules.literal else {}
        changes |= {} if pad_id is None else {"pad_token": tokenizer.backend.id_to_token(pad_id)}
    tokenizer.save(folder, changes)
    if _difference(corpus, folder):  # Its class rebuilds the tokenizer, and not as it was trained.
        tokenizer.save(folder, changes | {"tokenizer_class": "PreTrainedTokenizerFast"})
        if difference := _difference(corpus, folder):
            log.warning("AutoTokenizer on this export %s. Use PreTrainedTokenizerFast instead.", difference)


def _difference(corpus: Corpus, folder: Path) -> str | None:
    is_read_by_gacc = loading.is_read_by_gacc(folder)
    if not is_read_by_gacc and find_spec("transformers") is None:
        return None
    texts: list[Any] = [_SAMPLE] * (1 if corpus.data.pair_field is None else 2)
    try:
        if is_read_by_gacc:
            ids = loading.load(str(folder / "tokenizer.json"), "OUT_DIR").backend.encode(*texts).ids
        else:
            ids = loading.from_transformers(folder)(*texts, verbose=False).input_ids
    except Exception as error:  # Each class fails in its own way.
        return f"fails ({first_line(error)})"
    return None if ids == corpus.tokenizer.backend.encode(*texts).ids else "gives other ids than were trained"
