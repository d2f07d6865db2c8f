"""LoRA's keys, which both trainers pass on to `peft`."""

import re

from gacc.launcher.importing.dropped import ADVICE
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings

_DISTINCT = re.compile(r"(.*\.)?(q|k|v|o|qkv|gate|up|down|gate_up)_proj")
"""Names that are no part of another layer's name, in the models that have them."""


def targets(names: list[str], key: str, recipe: Recipe) -> None:
    """`peft` matches the end of a layer's name, and gacc any part of it."""
    if names in (["all"], ["all-linear"]):
        return
    if not all(re.fullmatch(r"[\w.]+", name) for name in names):
        recipe.differs(key, "gacc reads no regular expression, so every linear layer is adapted. Set lora.targets")
        return
    embeddings = [name for name in names if "embed" in name]
    linear = [name for name in dict.fromkeys(names) if name not in embeddings]
    recipe.set("lora.targets", linear)
    remarks = []
    if embeddings:
        remarks.append(f"{embeddings[0]} gets no adapter, and lora.also_train would train it in full")
    if loose := [name for name in linear if not _DISTINCT.fullmatch(name) and name != "lm_head"]:
        remarks.append(f"gacc adapts every layer that has {' or '.join(loose)} anywhere in its name")
    if remarks:
        recipe.differs(key, "; ".join(remarks))


def quantise(bits: int | None, key: str, recipe: Recipe) -> None:
    if bits == 4:
        recipe.set("lora.quantize", "nf4")
    elif bits:
        recipe.differs(key, ADVICE["load_in_8bit"])


def lora_plus(settings: Settings, recipe: Recipe) -> None:
    if ratio := settings.number("loraplus_lr_ratio"):
        recipe.set("optimizer.lr_multipliers", {"lora_B": ratio})


def go_on_from(folder: str, key: str, recipe: Recipe) -> None:
    """A saved adapter has its own rank and targets."""
    recipe.set("model.adapter", folder)
    if recipe.base in ("dpo", "kto") and recipe.values.get("task.objective", "dpo") == "dpo":
        recipe.differs(key, "the reference model is the base with this adapter, and not the base alone")


def dropout(settings: Settings, recipe: Recipe) -> None:
    """Their trainers for preferences turn dropout off, as gacc does."""
    rate = settings.number("lora_dropout")
    if recipe.base not in ("dpo", "kto"):
        recipe.set("lora.dropout", rate)
