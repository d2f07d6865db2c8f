"""Refuses `data` keys that cannot take effect in a kind of corpus."""

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats.rows import folded
from gacc.recipes.data.sources.hub_dataset import PREFIX
from gacc.recipes.data.tokenised.rules import Style
from gacc.recipes.settings import Data, check_sources, named_paths, sections

_CHAT_KEYS = ("train_on", "chat_template", "template_args", "overlong")


def check_text_keys(data: Data, style: Style, pretrained: str | None) -> None:
    check_sources(data)
    if style != "causal":
        _refuse_mask_documents(data)
        _require_room_for_text(data)
    _refuse_chat_keys(data, (*_CHAT_KEYS, "packing"))
    _check_reading_keys(data, pretrained)
    _refuse_label_keys(data)


def check_preference_keys(data: Data, pretrained: str | None, has_labels: bool) -> None:
    if data.train_on == "all":
        raise InputError("data.train_on=all would score the prompt, and a preference is about replies. Leave it out.")
    check_chat_keys(data.model_copy(update={"label_field": Data().label_field}) if has_labels else data, pretrained)


def check_chat_keys(data: Data, pretrained: str | None) -> None:
    check_sources(data)
    _refuse_mask_documents(data)
    if data.stride is not None:
        raise InputError("data.stride is for packed text, and a conversation is one sample. Set data.stride=null.")
    if data.seq_len < 2:
        raise InputError("data.seq_len=1 leaves a conversation nothing to learn. Use 2 or more.")
    _check_reading_keys(data, pretrained)
    _refuse_label_keys(data)


def check_labelled_keys(data: Data, pretrained: str | None) -> None:
    check_sources(data)
    if data.mix is not None:
        raise InputError("data.mix is for language models, and this task classifies. Put the rows under one data.path.")
    _refuse_mask_documents(data)
    _refuse_chat_keys(data, _CHAT_KEYS)
    _require_room_for_text(data)
    _check_reading_keys(data, pretrained)
    if data.stride is not None:
        raise InputError("data.stride is for packed text, and labelled rows are not packed. Set data.stride=null.")
    for name in "text_field", "label_field":
        if data.pair_field is not None and folded(data.pair_field) == folded(getattr(data, name)):
            raise InputError(
                f"data.pair_field and data.{name} both name {data.pair_field!r}. Set data.pair_field to the field of "
                "the second text, or to null."
            )


def _check_reading_keys(data: Data, pretrained: str | None) -> None:
    tokenizer = data.tokenizer or pretrained
    if data.vocab_size is not None and tokenizer:
        raise InputError(
            f"data.vocab_size sizes a tokenizer that gacc trains, but this run takes that of {tokenizer}. "
            "Set data.vocab_size=null."
        )
    has_files = any(not path.startswith(PREFIX) for path in named_paths(data))
    for name in "format", "encoding":
        if getattr(data, name) and not has_files:
            raise InputError(
                f"data.{name} is for files, and neither data.path nor data.eval_path names any. Leave it out."
            )
    for key, section in sections(data).items():
        try:
            b"text".decode(section.encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise InputError(
                f"{key}.encoding cannot be {section.encoding!r}. "
                "Valid: a Python codec, such as cp1252, latin-1 or shift_jis."
            ) from None


def _require_room_for_text(data: Data) -> None:
    if data.seq_len < 3:
        raise InputError(f"data.seq_len={data.seq_len} leaves no room between [CLS] and [SEP]. Use 3 or more.")


def _refuse_mask_documents(data: Data) -> None:
    if data.mask_documents:
        raise InputError(
            "data.mask_documents is for a causal model on packed text. Conversations are always kept apart, and "
            "other tasks cannot do it. Leave it out."
        )


def _refuse_chat_keys(data: Data, names: tuple[str, ...]) -> None:
    defaults = Data()
    given = [f"data.{name}" for name in names if getattr(data, name) != getattr(defaults, name)]
    given += [f"{key}.ignore_fields" for key, section in sections(data).items() if section.ignore_fields]
    if given:
        raise InputError(f"{given[0]} is for conversations, and this task reads none. Use +recipe=sft.")


def _refuse_label_keys(data: Data) -> None:
    if data.label_field != Data().label_field:
        raise InputError("data.label_field is set, but a language model reads no labels. Use +recipe=classify.")
    if data.pair_field is not None:
        raise InputError("data.pair_field is set, but a language model reads no pairs of texts. Use +recipe=classify.")
