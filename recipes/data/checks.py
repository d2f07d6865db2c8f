"""Refusing `data` keys that cannot take effect in a task."""

from collections.abc import Collection

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats.rows import folded
from gacc.recipes.data.sources.hub_dataset import PREFIX
from gacc.recipes.data.tokenised.tokenising import Style
from gacc.recipes.settings import Data, Source, check_mix, named_paths, sections

_CHAT_KEYS = ("train_on", "chat_template", "template_args", "overlong")


def check_kinds(data: Data | Source, kinds: Collection[str], section: str) -> None:
    """Refuses keys that are for a kind of file which none of the paths names."""
    for name, kind in {"token_dtype": "tokens", "text_field": "text", "encoding": "text"}.items():
        if kind not in kinds and getattr(data, name) not in (None, Data.model_fields[name].default):
            raise InputError(f"{section}.{name} is for files of {kind}, and no path names any. Leave it out.")


def check_keys(data: Data, style: Style, pretrained: str | None, is_chat: bool) -> None:
    check_mix(data)
    if data.mix is not None and style == "labelled":
        raise InputError("data.mix is for language models, and this task classifies. Put the rows under one data.path.")
    if data.mask_documents and (is_chat or style != "causal"):
        raise InputError(
            "data.mask_documents is for a causal model on packed text. Conversations are always kept apart, and "
            "other tasks cannot do it. Leave it out."
        )
    for name in _CHAT_KEYS if style == "labelled" else (*_CHAT_KEYS, "packing"):
        if not is_chat and getattr(data, name) != getattr(Data(), name):
            raise InputError(f"data.{name} is for conversations, and this task reads none. Use +recipe=sft.")
    if is_chat and data.stride is not None:
        raise InputError("data.stride is for packed text, and a conversation is one sample. Set data.stride=null.")
    if is_chat and data.seq_len < 2:
        raise InputError("data.seq_len=1 leaves a conversation nothing to learn. Use 2 or more.")
    if style != "causal" and data.seq_len < 3:
        raise InputError(f"data.seq_len={data.seq_len} leaves no room between [CLS] and [SEP]. Use 3 or more.")
    if data.vocab_size is not None and (given := data.tokenizer or pretrained):
        raise InputError(
            f"data.vocab_size sizes a tokenizer that gacc trains, but this run takes that of {given}. "
            "Set data.vocab_size=null."
        )
    has_files = any(not path.startswith(PREFIX) for path in named_paths(data))
    for name in "format", "encoding":
        if getattr(data, name) and not has_files:
            raise InputError(
                f"data.{name} is for files, and neither data.path nor data.eval_path names any. Leave it out."
            )
    for section, node in sections(data).items():
        if node.ignore_fields and not is_chat:
            raise InputError(
                f"{section}.ignore_fields is for conversations, and this task reads none. Use +recipe=sft."
            )
        try:
            b"text".decode(node.encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise InputError(
                f"{section}.encoding cannot be {node.encoding!r}. "
                "Valid: a Python codec, such as cp1252, latin-1 or shift_jis."
            ) from None
    if style == "labelled" and data.stride is not None:
        raise InputError("data.stride is for packed text, and labelled rows are not packed. Set data.stride=null.")
    if style != "labelled" and data.label_field != Data().label_field:
        raise InputError("data.label_field is set, but a language model reads no labels. Use +recipe=classify.")
    if data.pair_field is None:
        return
    if style != "labelled":
        raise InputError("data.pair_field is set, but a language model reads no pairs of texts. Use +recipe=classify.")
    for name in "text_field", "label_field":
        if folded(data.pair_field) == folded(getattr(data, name)):
            raise InputError(
                f"data.pair_field and data.{name} both name {data.pair_field!r}. Set data.pair_field to the field of "
                "the second text, or to null."
            )
