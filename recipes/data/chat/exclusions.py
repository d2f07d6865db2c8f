"""The ways in which data sets mark a row or a turn as not to be learnt."""

from collections.abc import Mapping
from typing import Any

from gacc.recipes.data.chat.refusal import Refused, ignoring
from gacc.recipes.data.formats.rows import folded, short

_LEARNT_IF_TRUE = {"weight", "train", "training", "trainable", "learn", "label", "kto_tag", "desirable"}
_LEARNT_IF_TRUE |= {"loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"}
_LEARNT_IF_FALSE = {"masked"}
_NOT_OBEYED = {"mask", "train_detail", "training_detail", "train_details"}
"""`mask` means one thing to some trainers and the opposite to others. The rest are about a part of a turn."""
FIELDS = _LEARNT_IF_TRUE | _LEARNT_IF_FALSE | _NOT_OBEYED

_YES = {"true", "yes", "1", "1.0", "good", "desirable", "chosen", "correct"}
_NO = {"false", "no", "0", "0.0", "bad", "undesirable", "rejected", "incorrect", "wrong"}
_MAY_BE_A_CLASS = {"0", "0.0", "no", "negative", "unsafe"}
"""Values of `label` that may name the class of the question, or judge the answer."""


def is_learnt(fields: Mapping[str, Any], owner: str) -> bool:
    """Whether the fields of a row or a turn let it be learnt. `owner` is what messages call it."""
    learnt = True
    for key, value in fields.items():
        name = folded(str(key))
        if name in _LEARNT_IF_TRUE and _truth(name, value, owner) is False:
            learnt = False
        if name in _LEARNT_IF_FALSE and _truth(name, value, owner) is True:
            learnt = False
        if name in _NOT_OBEYED and value not in ("", [], "User"):  # NeMo's "mask": "User" is what happens anyway.
            raise Refused(
                f"{owner} has the field `{name}`, which gacc cannot obey",
                f"Give a whole turn that is not to be learnt `weight: 0`. {ignoring(name)}",
            )
    return learnt


def verdict(value: Any) -> bool | None:
    """Whether a value says yes or no. None if it says neither."""
    text = str(value).strip().lower()
    return text in _YES if text in _YES or text in _NO else None


def _truth(name: str, value: Any, owner: str) -> bool | None:
    """What a value says. None if it says nothing, as an empty cell or a label such as `maths` does."""
    text = str(value).strip().lower()
    if name == "label" and text in _MAY_BE_A_CLASS:
        raise Refused(
            f"{owner} has the label {short(value)}, which may be a class or may mean that it is not to be learnt",
            f"To leave it out, write `label: false` or `weight: 0`. {ignoring(name)}",
        )
    if verdict(text) is not None:
        return verdict(text)
    is_number = text.lstrip("-").replace(".", "", 1).isdigit()
    if text == "" or (name == "label" and not is_number):
        return None
    valid = "false, true" if name == "label" else "0, 1, false, true"
    raise Refused(
        f"{owner} has the {name} {short(value)}, which does not say whether to learn it. Valid: {valid}",
        ignoring(name),
    )
