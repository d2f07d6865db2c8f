"""The options in `tokenizer_config.json` that change a text's ids. One that is set overrides `tokenizer.json`."""

import copy
import json
from collections.abc import Iterator
from typing import Any

import tokenizers
from tokenizers import processors

from gacc.recipes.data.tokenizers.tokenizer_files import Config, content

BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
"""Each option, with the field of `BertNormalizer` that it sets."""

Step = dict[str, Any]


def apply(backend: tokenizers.Tokenizer, config: Config) -> None:
    """Changes `backend` only where an option in `config`, which has no nulls, disagrees with it."""
    before = pipeline(backend)
    after = copy.deepcopy(before)
    for step in steps(after["normalizer"], "BertNormalizer"):
        step |= {field: config[option] for option, field in BERT_OPTIONS.items() if option in config}
    if "add_prefix_space" in config:
        _set_prefix_space(after, bool(config["add_prefix_space"]))
    if after != before:
        changed = tokenizers.Tokenizer.from_str(json.dumps(after))
        backend.normalizer = changed.normalizer
        backend.pre_tokenizer = changed.pre_tokenizer
    _set_frame(backend, config)


def pipeline(backend: tokenizers.Tokenizer) -> Config:
    """The normalizer and the pre-tokenizer, as the content of a `tokenizer.json` with no vocabulary."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    empty.normalizer = backend.normalizer
    empty.pre_tokenizer = backend.pre_tokenizer
    return dict(json.loads(empty.to_str()))


def steps(step: Step | None, kind: str) -> Iterator[Step]:
    """The steps of the type `kind` in a normalizer or a pre-tokenizer."""
    if step is None:
        return
    if step["type"] == kind:
        yield step
    for key in "normalizers", "pretokenizers":  # A `Sequence` has one of the two.
        for inner in step.get(key, ()):
            yield from steps(inner, kind)


def frame(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer itself puts before and after a text."""
    encoding = backend.encode("a")
    in_text = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    if not in_text:  # The vocabulary has no token for the text.
        return encoding.ids[:1], encoding.ids[1:]
    return encoding.ids[: in_text[0]], encoding.ids[in_text[-1] + 1 :]


def _set_prefix_space(pipeline: Config, wanted: bool) -> None:
    for step in steps(pipeline["pre_tokenizer"], "ByteLevel"):
        step["add_prefix_space"] = wanted
    for step in steps(pipeline["pre_tokenizer"], "Metaspace"):
        prepends = step["prepend_scheme"] != "never"
        if prepends != wanted:
            step["prepend_scheme"] = "first" if wanted else "never"
    if not wanted:  # The first SentencePiece conversions add the space in their normalizer.
        for sequence in steps(pipeline["normalizer"], "Sequence"):
            sequence["normalizers"] = [step for step in sequence["normalizers"] if step["type"] != "Prepend"]


def _set_frame(backend: tokenizers.Tokenizer, config: Config) -> None:
    """Obeys `add_bos_token` and `add_eos_token`. An encoder's frame, which opens with its `cls_token`, stays."""
    before, after = frame(backend)
    if before and "cls_token" in config and backend.id_to_token(before[0]) == content(config["cls_token"]):
        return
    opening_ids = _with_option(backend, config, "bos", before)
    closing_ids = _with_option(backend, config, "eos", after)
    if opening_ids == before and closing_ids == after:
        return
    opening = [backend.id_to_token(id) for id in opening_ids]
    closing = [backend.id_to_token(id) for id in closing_ids]
    ids_by_token = dict(zip(opening + closing, opening_ids + closing_ids, strict=True))
    single = [*opening, "$A", *closing]
    pair = single + [f"{piece}:1" for piece in (*opening, "$B", *closing)]
    backend.post_processor = processors.TemplateProcessing(single, pair, list(ids_by_token.items()))


def _with_option(backend: tokenizers.Tokenizer, config: Config, role: str, ids: list[int]) -> list[int]:
    """One side of the frame, with or without the token of `role` (`bos` or `eos`), as its option says."""
    is_wanted = config.get(f"add_{role}_token")
    token = config.get(f"{role}_token")
    if is_wanted is None or not token:
        return ids
    token_id = backend.token_to_id(content(token))
    if token_id is None:
        return ids
    if not is_wanted:
        return [id for id in ids if id != token_id]
    return ids if token_id in ids else [token_id, *ids]
