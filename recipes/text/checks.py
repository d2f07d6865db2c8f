"""Refusing `data` keys that cannot take effect in a task."""

from gacc.launcher.errors import InputError
from gacc.recipes.settings import Data
from gacc.recipes.text.hub_dataset import PREFIX
from gacc.recipes.text.tokenising import Style


def check_keys(data: Data, style: Style, pretrained: str | None, is_chat: bool) -> None:
    for name in () if is_chat else ("train_on", "chat_template", "overlong", "packing"):
        if getattr(data, name) != getattr(Data(), name):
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
    has_files = any(path and not path.startswith(PREFIX) for path in (data.path, data.eval_path))
    for name in "format", "encoding":
        if getattr(data, name) and not has_files:
            raise InputError(
                f"data.{name} is for files, and neither data.path nor data.eval_path names any. Leave it out."
            )
    try:
        b"text".decode(data.encoding or "utf-8", "replace")
    except (LookupError, ValueError):
        raise InputError(
            f"data.encoding cannot be {data.encoding!r}. Valid: a Python codec, such as cp1252, latin-1 or shift_jis."
        ) from None
    if style == "labelled" and data.stride is not None:
        raise InputError("data.stride is for packed text, and labelled rows are not packed. Set data.stride=null.")
    if style != "labelled" and data.label_field != Data().label_field:
        raise InputError("data.label_field is set, but a language model reads no labels. Use +recipe=classify.")
